# Trains a new head on a frozen DINOv2. A folder per class, or a zip of one, can stand in for TFDS.
output: runs/flowers_dinov2
model:
  pretrained: facebook/dinov2-small
  freeze: backbone
data:
  train: tfds:tf_flowers@train
  validation: 0.2
  shape: [224, 224]   # DINOv2 reads any size; its patches are 14 pixels wide
optimizer:
  name: adamw
  learning_rate: 1e-3
  weight_decay: 0.01
  schedule: linear
  warmup: 0
  clip_norm: 1.0
training:
  epochs: 10
  batch_size: 32
  monitor: accuracy
