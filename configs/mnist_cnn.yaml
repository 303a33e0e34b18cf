# The first start downloads and prepares MNIST, which needs the tfds extra.
output: runs/mnist_cnn
model:
  name: cnn
  channels: [32, 64]
  hidden: [128]
  dropout: 0.25
data:
  train: tfds:mnist@train
  validation: 0.1
  test: tfds:mnist@test
optimizer:
  name: adam
  learning_rate: 2e-3
  schedule: cosine
training:
  epochs: 4
  batch_size: 128
