"""`tunerd demo`."""
