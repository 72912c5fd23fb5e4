"""The version of all four packages. It is read from here, since a source tree has no package metadata."""

VERSION = "0.1.0"
