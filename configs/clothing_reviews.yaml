# A review with the other columns of its table. Each is written into the text after its name.
output: runs/clothing_reviews
model:
  pretrained: sentence-transformers/all-MiniLM-L6-v2
  attention_dropout: 0
data:
  train: data/clothing_reviews/val.csv
  test: data/clothing_reviews/test.csv
  inputs: [Rating, Age, Class Name, Title, Review Text]
  target: Recommended IND
  max_length: 160
optimizer:
  learning_rate: 1e-4
  warmup: 0.1
training:
  epochs: 2
  batch_size: 16
