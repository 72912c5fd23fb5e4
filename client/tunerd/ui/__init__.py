"""`tunerd ui`: a live page, served on loopback by a client of the daemon. It draws with the report's code."""
