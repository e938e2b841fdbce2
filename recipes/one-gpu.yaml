# A 1.7B base model on one GPU of 24 GB or more. The settings are starting points: only a random model has run at size.
model: Qwen/Qwen3-1.7B-Base
seed: 0
lora_rank: 32
max_length: 2048

sft:
  data: HuggingFaceH4/ultrachat_200k?split=train_sft
  limit: 20000
  batch_size: 32
  learning_rate: 2.0e-4
  eval_fraction: 0.02
  max_new_tokens: 512

reward_model:
  data: &rankings openbmb/UltraFeedback
  limit: 20000
  batch_size: 16
  learning_rate: 1.0e-4
  eval_fraction: 0.05

ppo:
  data: *rankings
  limit: 20000
  batch_size: 128
  max_steps: 200
  max_new_tokens: 512
  learning_rate: 5.0e-5
  kl_target: 12
  eval_fraction: 0.02
