# Fine-tunes all of a ResNet on few photos. A folder per class, or a zip of one, can stand in for TFDS.
output: runs/flowers_resnet
model:
  pretrained: timm/resnet18.a1_in1k
data:
  train: tfds:tf_flowers@train
  validation: 0.5
  shape: [128, 128]
  augment: [flip, resized_crop, rotate, color]
optimizer:
  learning_rate: 1e-3
  warmup: 0.1
training:
  epochs: 12
  batch_size: 30
  restore_best: false
