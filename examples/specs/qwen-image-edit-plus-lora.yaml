# An editing LoRA for Qwen-Image-Edit 2509 or 2511, which take several references.
model:
  path: Qwen/Qwen-Image-Edit-2511
  offload: true  # Its 20 billion weights stay in about 41 GiB of host memory. With less, use `quantization: nf4-bnb`.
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
