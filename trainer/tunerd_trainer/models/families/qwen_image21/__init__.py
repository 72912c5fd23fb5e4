"""Qwen-Image 2.1, which generates and edits: one causal stream of tokens, conditioned on Qwen3-VL."""
