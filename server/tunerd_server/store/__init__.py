"""The daemon's state folder, and the SQLite database in it."""
