"""The Python API: `Client`, its handles on runs, and the transfer of files to and from the daemon."""
