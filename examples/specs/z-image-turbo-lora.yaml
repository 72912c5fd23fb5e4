# A LoRA for Z-Image Turbo, which still generates in 8 steps afterwards.
model:
  path: Tongyi-MAI/Z-Image-Turbo
  assistant_lora: ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors
method: lora
lora: {rank: 16}
steps: 2000
batch_size: 1
optimizer: {learning_rate: 1e-4}
datasets:
  - {path: photos, resolution: 1024}  # beside this file: fox.jpg with fox.txt, and so on
validation: {prompts: [a red fox], every: 250}
