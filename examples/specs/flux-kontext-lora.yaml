# An editing LoRA for FLUX.1 Kontext. The model is gated: accept its licence and set HF_TOKEN for the daemon.
model:
  path: black-forest-labs/FLUX.1-Kontext-dev
  quantization: int8-quanto
method: lora
lora: {rank: 16}
steps: 2000
batch_size: 1
optimizer: {learning_rate: 1e-4}
datasets:
  - path: after  # beside this file: street.jpg as it should become, with the instruction in street.txt
    references: [before]  # street.jpg as it was
    resolution: 1024
validation:
  every: 250
  edits:
    - {prompt: make it night, references: [harbour.png]}
