# 1,797 handwritten digits that come with scikit-learn, so this needs no download.
output: runs/digits
model:
  name: mlp
  hidden: [256, 128]
  dropout: 0.1
data:
  train: sklearn:digits
  validation: 0.2
training:
  epochs: 20
  batch_size: 32
