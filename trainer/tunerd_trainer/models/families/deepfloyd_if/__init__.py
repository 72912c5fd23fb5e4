"""DeepFloyd IF, stage I. It has no VAE: its latents are the pixels."""
