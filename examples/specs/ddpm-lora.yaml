# A small pretrained model that trains on a CPU. It is unconditional, so the photos need no captions.
model: {path: google/ddpm-cifar10-32}
lora: {rank: 8}
steps: 120
batch_size: 4
optimizer: {learning_rate: 1e-3}
datasets:
  - {path: photos, flip: true}
validation: {split: 0.1, every: 60}
