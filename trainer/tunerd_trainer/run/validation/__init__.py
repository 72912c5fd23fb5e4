"""Evaluates a run without changing it: generated images, the held-out loss, and the gates on that loss."""
