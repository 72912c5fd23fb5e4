"""The messages and stubs of the `tunerd.v1` API, and the helpers that the client and the daemon share."""
