"""Unconditional DDPMs. They take no text and have no VAE: their latents are the pixels."""
