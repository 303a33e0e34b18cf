# SST-2's test split has no labels, so only validation is scored. hf: sources need the hf extra.
output: runs/sst2_distilbert
model:
  pretrained: distilbert/distilbert-base-uncased
  attention_dropout: 0  # lets a fused attention kernel train it
data:
  train: hf:nyu-mll/glue:sst2@train
  validation: hf:nyu-mll/glue:sst2@validation
  inputs: [sentence]
optimizer:
  learning_rate: 5e-5
  schedule: linear
training:
  epochs: 1
  batch_size: 32
  monitor: accuracy
