# An editing LoRA for the first Qwen-Image-Edit, which takes one reference.
model:
  path: Qwen/Qwen-Image-Edit
  offload: true  # Up to 38 GiB of its weights stay in host memory. `quantization: int8-w8a8` halves that.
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
