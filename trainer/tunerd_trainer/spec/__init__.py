"""Turns the user's spec into the one that runs: defaults, checks, schedules and updates. Does not import torch."""
