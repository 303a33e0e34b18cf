# Sentence embeddings from pairs with a score. hf: sources need the hf extra.
task: embedding
output: runs/stsb_embedding
model:
  pretrained: sentence-transformers/all-MiniLM-L6-v2
  attention_dropout: 0  # lets a fused attention kernel train it
data:
  train: hf:sentence-transformers/stsb@train
  validation: hf:sentence-transformers/stsb@validation
  test: hf:sentence-transformers/stsb@test
  inputs: [sentence1, sentence2]
  target: score
optimizer:
  learning_rate: 5e-5
  warmup: 0.1
training:
  epochs: 1
  batch_size: 32
  monitor: spearman
