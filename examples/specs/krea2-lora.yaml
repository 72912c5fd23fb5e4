# A LoRA for Krea 2 Raw. The model is gated: accept its licence and set HF_TOKEN for the daemon.
model:
  path: krea/Krea-2-Raw
  quantization: int8-quanto  # Its 12.8 billion weights alone would overfill the card.
method: lora
lora: {rank: 16}
steps: 2000
batch_size: 1
optimizer: {learning_rate: 1e-4}
datasets:
  - {path: photos, resolution: 1024}  # beside this file: fox.jpg with fox.txt, and so on
validation: {prompts: [a red fox], every: 250}
