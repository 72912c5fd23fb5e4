"""The life of a run inside the daemon."""
