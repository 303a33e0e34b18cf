# SST-2's test split has no labels, so only validation is scored. hf: sources need the hf extra.
output: runs/sst2_modernbert
model:
  pretrained: answerdotai/ModernBERT-base
data:
  train: hf:nyu-mll/glue:sst2@train[:4000]  # remove the slice to train on all 67,349 rows
  validation: hf:nyu-mll/glue:sst2@validation
  inputs: [sentence]
optimizer:
  learning_rate: 5e-5
  schedule: linear
  warmup: 12
training:
  epochs: 1
  batch_size: 32
  monitor: accuracy
