"""Decides whether a spec can run, before any weight is loaded."""
