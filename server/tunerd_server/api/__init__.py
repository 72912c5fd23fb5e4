"""The gRPC service and the HTTP port, and their access control."""
