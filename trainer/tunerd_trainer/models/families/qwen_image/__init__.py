"""Qwen-Image: two streams of tokens, conditioned on Qwen2.5-VL."""
