"""FLUX.2 klein: a smaller FLUX.2, conditioned on Qwen3, with classifier-free guidance."""
