"""A run's stages and its training loop, and the files that they keep in the run's folder."""
