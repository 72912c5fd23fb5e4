# A LoRA for FLUX.2 klein 9B. The model is gated: accept its licence and set HF_TOKEN for the daemon.
model:
  path: black-forest-labs/FLUX.2-klein-base-9B
  quantization: int8-quanto  # FLUX.2-klein-base-4B needs none.
method: lora
lora: {rank: 16}
steps: 2000
batch_size: 1
optimizer: {learning_rate: 1e-4}
datasets:
  - {path: photos, resolution: 1024}  # beside this file: fox.jpg with fox.txt, and so on
validation: {prompts: [a red fox], every: 250}
