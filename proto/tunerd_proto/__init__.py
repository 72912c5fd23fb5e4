"""The messages and stubs of the `tunerd.v1` API."""
