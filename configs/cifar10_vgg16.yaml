# The global batch is 128 times the first machine's devices, and stays so on any later one.
output: runs/cifar10_vgg16
model:
  name: vgg16
  batch_norm: true
  hidden: [512]
  dropout: 0.3
data:
  train: tfds:cifar10@train
  validation: 0.1
  test: tfds:cifar10@test
  augment: [flip, crop]
optimizer:
  name: adamw
  learning_rate: 1e-3
  weight_decay: 0.05
  schedule: cosine
  warmup: 0.05
training:
  epochs: 30
  per_device_batch_size: 128
  monitor: accuracy
