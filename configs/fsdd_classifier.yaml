# Tells spoken digits apart with a new head on Whisper's frozen encoder. Each table has the columns
# `path` and `label`; a folder per class, or a zip of one, can stand in for it.
output: runs/fsdd_classifier
model:
  pretrained: openai/whisper-tiny
  freeze: backbone
data:
  train: data/fsdd/train.csv
  test: data/fsdd/test.csv
optimizer:
  schedule: linear
training:
  epochs: 1000  # the encoder runs once, so these cost little
  batch_size: 32
