"""Krea 2: one stream of text and image tokens, conditioned on twelve layers of Qwen3-VL."""
