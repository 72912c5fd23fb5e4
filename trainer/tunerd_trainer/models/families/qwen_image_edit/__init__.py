"""Qwen-Image-Edit: Qwen-Image with reference images, which go to the text encoder as well as to the denoiser."""
