# A LoRA for FLUX.2 dev. The model is gated: accept its licence and set HF_TOKEN for the daemon.
model:
  path: black-forest-labs/FLUX.2-dev
  offload: true  # Most of its 32 billion weights stay in host memory, up to 60 GiB.
  text_quantization: nf4-bnb  # Its text encoder has 24 billion.
method: lora
lora: {rank: 16}
steps: 2000
batch_size: 1
optimizer: {learning_rate: 1e-4}
datasets:
  - {path: photos, resolution: 1024}  # beside this file: fox.jpg with fox.txt, and so on
validation: {prompts: [a red fox], every: 250}
