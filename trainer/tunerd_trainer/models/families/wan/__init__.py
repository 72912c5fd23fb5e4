"""Wan 2.1 and 2.2, from text to video."""
