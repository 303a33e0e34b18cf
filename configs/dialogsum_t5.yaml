# Summarises dialogues with T5. For your own file, change the sources and the two columns.
output: runs/dialogsum_t5
task: seq2seq
model:
  pretrained: google-t5/t5-small
data:
  train: hf:knkarthick/dialogsum@train
  validation: hf:knkarthick/dialogsum@validation
  inputs: [dialogue]
  target: summary
  prefix: "summarize: "
  max_length: 512
  max_target_length: 96
optimizer:
  learning_rate: 5e-4
training:
  epochs: 3
  batch_size: 8
generation:
  beams: 4
