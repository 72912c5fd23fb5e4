# A LoRA for each of Wan 2.2's two experts, in one run. It needs tunerd[server,video].
model:
  path: Wan-AI/Wan2.2-T2V-A14B-Diffusers
  experts: both  # With high-noise or low-noise, the run has half the weights.
  quantization: int8-w8a8
  offload: true
method: lora
lora: {rank: 16}
steps: 2000
batch_size: 1
optimizer: {learning_rate: 1e-4}
objective: {shift: 7}  # Half of the samples then go to each expert.
datasets:
  - {path: clips, resolution: 640, frames: 33}  # beside this file: fox.mp4 with fox.txt, and so on
validation: {prompts: [a red fox runs through snow], resolution: 832x480, every: 250}
