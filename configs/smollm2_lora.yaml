# Chat fine-tuning: messages, ShareGPT, Alpaca or pairs. Only the assistant's tokens are scored.
task: causal_lm
output: runs/smollm2_lora
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8, alpha: 16}
data:
  train: hf:HuggingFaceTB/smoltalk:everyday-conversations@train
  validation: hf:HuggingFaceTB/smoltalk:everyday-conversations@test
  max_length: 512
training:
  epochs: 1
  batch_size: 8
