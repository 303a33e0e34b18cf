# Finds the answer to a question in a passage. SQuAD's own JSON files work too.
task: question_answering
output: runs/squad_distilbert
model:
  pretrained: distilbert/distilbert-base-uncased
  attention_dropout: 0  # lets a fused attention kernel train it
data:
  train: hf:rajpurkar/squad@train
  validation: hf:rajpurkar/squad@validation
  max_length: 384  # a longer passage is read in overlapping windows
training:
  epochs: 2
  batch_size: 32
  monitor: f1
