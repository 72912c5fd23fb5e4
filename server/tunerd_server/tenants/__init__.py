"""The teams that share a daemon: their settings, and the file that lists them."""
