# A LoRA for Wan 2.1 14B, from text to video. It needs tunerd[server,video].
model:
  path: Wan-AI/Wan2.1-T2V-14B-Diffusers
  quantization: int8-w8a8
  offload: true
method: lora
lora: {rank: 16}
steps: 2000
batch_size: 1
optimizer: {learning_rate: 1e-4}
datasets:
  - {path: clips, resolution: 640, frames: 33}  # beside this file: fox.mp4 with fox.txt, and so on. 640 is 480p's area.
validation: {prompts: [a red fox runs through snow], resolution: 832x480, every: 250}
