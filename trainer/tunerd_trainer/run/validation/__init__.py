"""Evaluates a run without changing it: generated images, their scores, the held-out loss, and the gates on those."""
