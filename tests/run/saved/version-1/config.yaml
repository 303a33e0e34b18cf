task: classification
seed: 0
output: version-1
model:
  name: mlp
  dropout: 0.0
  hidden:
  - 4
data:
  train: sklearn:digits
  validation: 0.2
  limit: 25
  augment: []
  mask_probability: 0.15
optimizer:
  name: adamw
  learning_rate: 0.001
  weight_decay: 0.0
  momentum: 0.0
  clip_norm: null
  schedule: cosine
  warmup: 2.0
training:
  epochs: 3
  steps: null
  batch_size: 4
  per_device_batch_size: null
  evaluate_every: epoch
  monitor: loss
  restore_best: true
  early_stopping: null
  plateau: null
  class_weights: null
  label_smoothing: 0.0
hardware:
  platform: auto
  precision: auto
  sharding: auto
  tensor_parallel: 1
  microbatch_size: auto
  remat: auto
  memory_limit: auto
  time_limit: null
  deterministic: false
  distributed: null
checkpoint:
  every: 5min
  keep: 1
  mirror: null
logging:
  every: 1
  tensorboard: false
  wandb: null
  profile: null
