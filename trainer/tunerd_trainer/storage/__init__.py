"""Reads and writes the daemon's disks, S3, Google Cloud Storage, uploads and the Hugging Face Hub."""
