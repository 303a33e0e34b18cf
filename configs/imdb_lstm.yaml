# Any CSV with the columns text and label can stand in for the TFDS set.
output: runs/imdb_lstm
model:
  name: lstm
  vocabulary: 10000
  embedding: 128
  hidden: [32]
data:
  train: tfds:imdb_reviews@train
  validation: 0.1
  test: tfds:imdb_reviews@test
  max_length: 500
optimizer:
  name: adam
  learning_rate: 1e-3
training:
  epochs: 3
  batch_size: 128
