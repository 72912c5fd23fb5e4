"""A pocket-size model and real data to train it on, made on the spot: what `tunerd demo` uses."""
