# A LoRA for Qwen-Image 2.1, which has a research licence. With `references`, it learns an edit.
model:
  path: Qwen/Qwen-Image-2.1
  quantization: int8-quanto  # Leaves room for its VAE to decode the validation images.
method: lora
lora: {rank: 16}
steps: 2000
batch_size: 1
optimizer: {learning_rate: 1e-4}
datasets:
  - {path: photos, resolution: 1024}  # beside this file: fox.jpg with fox.txt, and so on
validation: {prompts: [a red fox], every: 250}
