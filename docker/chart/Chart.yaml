apiVersion: v2
name: tunerd
description: A daemon that fine-tunes diffusion models, steered over gRPC
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
