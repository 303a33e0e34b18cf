# Any plain text will do. This is data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn.
task: causal_lm
output: runs/shakespeare_gpt2
model:
  pretrained: distilbert/distilgpt2
  attention_dropout: 0  # lets a fused attention kernel train it
data:
  train: input.txt
  validation: 0.05
  max_length: 256
optimizer:
  learning_rate: 1e-4
training:
  epochs: 2
  batch_size: 8
