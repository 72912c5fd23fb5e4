"""Z-Image: one stream of image and text tokens, conditioned on Qwen3."""
