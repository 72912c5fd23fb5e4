"""FLUX.1, dev and schnell. Its denoiser takes a sequence of 2 x 2 patches with their positions."""
