# Teach Gemma 3 sums, and score its final answers. It is gated: accept its terms and set HF_TOKEN.
task: causal_lm
output: runs/gemma3_gsm8k
model:
  pretrained: google/gemma-3-1b-it
  lora: {rank: 16, alpha: 32}
data:
  train: hf:openai/gsm8k:main@train
  validation: 0.02
  max_length: 512
training:
  epochs: 2
  batch_size: 8
  monitor: exact_match
generation:
  max_new_tokens: 256
  answer_pattern: "#### (.+)"
