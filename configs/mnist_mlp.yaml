# The first start downloads and prepares MNIST, which needs the tfds extra.
output: runs/mnist_mlp
model:
  name: mlp
  hidden: [256]
data:
  train: tfds:mnist@train
  validation: 0.1
  test: tfds:mnist@test
optimizer:
  name: adam
  learning_rate: 1e-3
training:
  epochs: 10
  batch_size: 32
