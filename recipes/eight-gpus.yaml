# An 8B base model on eight GPUs of 80 GB. The settings are starting points: this has not been run at size.
#   torchrun --nproc-per-node 8 -m tercet run recipes/eight-gpus.yaml --out runs/8b
model: Qwen/Qwen3-8B-Base
seed: 0
lora_rank: 64
max_length: 2048

# All weights are trained here, so they are sharded. The later stages train adapters.
sft:
  data: HuggingFaceH4/ultrachat_200k?split=train_sft
  lora_rank: 0
  shard: true
  batch_size: 128
  learning_rate: 1.0e-5
  eval_fraction: 0.005
  max_new_tokens: 512

reward_model:
  data: &rankings openbmb/UltraFeedback
  batch_size: 64
  learning_rate: 1.0e-4
  eval_fraction: 0.02

ppo:
  data: *rankings
  batch_size: 512
  max_steps: 300
  max_new_tokens: 512
  learning_rate: 3.0e-5
  kl_target: 15
  eval_fraction: 0.01
