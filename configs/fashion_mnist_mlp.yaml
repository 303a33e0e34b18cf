# Without the tfds extra, point data.train and data.test at a folder of the four idx files.
output: runs/fashion_mnist_mlp
model:
  name: mlp
  hidden: [256, 128]
  dropout: 0.2
data:
  train: tfds:fashion_mnist@train
  validation: 0.1
  test: tfds:fashion_mnist@test
optimizer:
  name: adam
  learning_rate: 1e-3
training:
  epochs: 50
  batch_size: 32
  early_stopping: {patience: 5}
  plateau: {factor: 0.5, patience: 3}
