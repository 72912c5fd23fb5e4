"""Finds a dataset's images and captions, in folders and tables. It decodes no image."""
