# DPO: each row has a prompt, a chosen answer and a rejected one, as texts or as chats.
task: preference
output: runs/smollm2_dpo
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data:
  train: hf:trl-lib/ultrafeedback_binarized@train
  validation: hf:trl-lib/ultrafeedback_binarized@test
  limit: 4000
  max_length: 1024
optimizer:
  learning_rate: 5e-5
training:
  epochs: 1
  batch_size: 8
  beta: 0.1
