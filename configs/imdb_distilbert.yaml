# hf: sources need the hf extra.
output: runs/imdb_distilbert
model:
  pretrained: distilbert/distilbert-base-uncased
  attention_dropout: 0  # lets a fused attention kernel train it
data:
  train: hf:stanfordnlp/imdb@train
  validation: 0.1
  test: hf:stanfordnlp/imdb@test
  max_length: 512
optimizer:
  learning_rate: 5e-5
training:
  epochs: 3
  batch_size: 16
  evaluate_every: epoch
  monitor: accuracy
  restore_best: true
