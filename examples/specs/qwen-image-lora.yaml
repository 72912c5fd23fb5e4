# A LoRA for Qwen-Image.
model:
  path: Qwen/Qwen-Image-2512
  offload: true  # Up to 38 GiB of its weights stay in host memory. `quantization: int8-w8a8` halves that.
method: lora
lora: {rank: 16}
steps: 2000
batch_size: 1
optimizer: {learning_rate: 1e-4}
datasets:
  - {path: photos, resolution: 1024}  # beside this file: fox.jpg with fox.txt, and so on
validation: {prompts: [a red fox], every: 250}
