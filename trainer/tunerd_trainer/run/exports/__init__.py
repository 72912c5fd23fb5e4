"""Exports a checkpoint as files that other programs load, and publishes them. Needs no GPU."""
