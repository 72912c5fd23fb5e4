"""The lifecycle of runs in the daemon: the handshake, the queue, operations and training attempts."""
