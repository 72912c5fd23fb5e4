"""Draws runs: one run's report, and a comparison of several. `tunerd ui` shows the same parts, live."""
