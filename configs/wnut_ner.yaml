# Named entities in tweets. Download the CoNLL files from github.com/leondz/emerging_entities_17.
task: token_classification
output: runs/wnut_ner
model:
  pretrained: distilbert/distilbert-base-uncased
  attention_dropout: 0  # lets a fused attention kernel train it
data:
  train: wnut17train.conll
  validation: emerging.dev.conll
training:
  epochs: 3
  batch_size: 16
  monitor: f1
