"""Metrics, and logs with secrets redacted."""
