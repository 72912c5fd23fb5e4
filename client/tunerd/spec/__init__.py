"""Reads a spec from a file or a mapping, with `--set` overrides, into a `RunSpec`."""

MAX_SPEC_BYTES = 2**20
