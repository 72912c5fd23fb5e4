"""A pocket-size model, and the data for `tunerd demo`, made on the spot."""
