"""The daemon. Only `tunerd_server.worker` loads torch, and it runs in separate processes."""
