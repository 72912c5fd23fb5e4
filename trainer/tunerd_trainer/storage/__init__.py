"""Where datasets lie: the daemon's disks, S3, or uploads."""
