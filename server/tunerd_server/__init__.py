"""The daemon. Only `tunerd_server.worker` loads torch, in processes of its own."""
