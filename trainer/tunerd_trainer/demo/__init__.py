"""The demo model and the datasets of `tunerd demo`, built locally."""
