"""Turns a checkpoint into the files that the user takes away, and publishes them. None of it needs a device."""
