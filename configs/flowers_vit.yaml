# Trains a new head on a frozen ViT. A folder per class, or a zip of one, can stand in for TFDS.
output: runs/flowers_vit
model:
  pretrained: google/vit-base-patch16-224
  freeze: backbone
data:
  train: tfds:tf_flowers@train
  validation: 0.2
training:
  epochs: 10
  batch_size: 32
  monitor: accuracy
