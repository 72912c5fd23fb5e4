"""Starts job processes, talks to them over sockets, and queues them for devices."""
