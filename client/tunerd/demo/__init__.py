"""The two guided tours of `tunerd demo`, which run real commands against a private daemon."""
