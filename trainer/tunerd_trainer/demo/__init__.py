"""The tiny model and the datasets of `tunerd demo`, made on the spot."""
