# How alike two sentences are: regression on text pairs. hf: sources need the hf extra.
task: regression
output: runs/stsb_minilm
model:
  pretrained: sentence-transformers/all-MiniLM-L6-v2
  attention_dropout: 0  # lets a fused attention kernel train it
data:
  train: hf:sentence-transformers/stsb@train
  validation: hf:sentence-transformers/stsb@validation
  inputs: [sentence1, sentence2]
  target: score
optimizer:
  learning_rate: 1e-4
  warmup: 0.1
training:
  epochs: 3
  batch_size: 32
  monitor: spearman
