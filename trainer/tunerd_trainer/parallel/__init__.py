"""Training in several processes. The first runs the loop, and tells the others what to do with it."""
