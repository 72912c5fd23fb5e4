"""The life of runs inside the daemon: the handshake, the queue, operations and attempts at training."""
