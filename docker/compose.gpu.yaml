# Adds this machine's NVIDIA cards to compose.yaml.
services:
  tunerd:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
