"""Reads and writes the daemon's disks, S3, uploads and the Hugging Face Hub."""
