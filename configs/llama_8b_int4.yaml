# An 8B chat model in 16 GB. Llama is gated: accept its terms and set HF_TOKEN, or use Qwen/Qwen3-8B.
task: causal_lm
output: runs/llama_8b_int4
model:
  pretrained: meta-llama/Llama-3.1-8B-Instruct
  lora: {rank: 16, alpha: 32}
  quantize: int4
data:
  train: hf:HuggingFaceH4/no_robots@train
  limit: 2000
  validation: 0.05
  max_length: 2048
training:
  epochs: 1
  batch_size: 8
hardware:
  remat: true # It cannot fit without, so no time goes to finding that out.
