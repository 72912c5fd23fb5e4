"""Finds a dataset's images and captions in folders and tables, without decoding any image."""
