"""From image files to the batch of each step."""
