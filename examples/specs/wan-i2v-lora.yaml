# A LoRA for Wan 2.1 14B, from an image to video. It needs tunerd[server,video].
model:
  path: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
  quantization: int8-w8a8
  offload: true
method: lora
lora: {rank: 16}
steps: 2000
batch_size: 1
optimizer: {learning_rate: 1e-4}
datasets:
  - {path: clips, resolution: 640, frames: 33}  # Each clip's first frame is the image that it starts from.
validation:
  every: 250
  edits:
    - {prompt: the boats rock on the waves, references: [harbour.png]}
