"""A run's stages and its training loop, with all that they keep in the run's folder."""
