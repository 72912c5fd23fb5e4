"""The gRPC service and the HTTP port, and who may call them."""
