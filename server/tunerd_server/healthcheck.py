"""A container's health check: exits with 0 if the daemon at TUNERD_METRICS_LISTEN is alive."""

import os
import sys
from http.client import HTTPConnection, HTTPException

LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}

if __name__ == "__main__":
    host, _, port = os.environ.get("TUNERD_METRICS_LISTEN", "127.0.0.1:9464").rpartition(":")
    try:
        connection = HTTPConnection(f"{LOOPBACK_FOR.get(host, host)}:{port}", timeout=8)
        connection.request("GET", "/healthz")
        sys.exit(connection.getresponse().status != 200)
    except (OSError, HTTPException) as error:
        sys.exit(f"Nothing answers at TUNERD_METRICS_LISTEN: {error}")
