"""Saves the training state as files, and restores it from them."""
