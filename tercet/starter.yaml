# The starter recipe: SmolLM2-135M learns to answer short questions under a constraint.
model: HuggingFaceTB/SmolLM2-135M
seed: 0

sft:
  data: starter
  epochs: 2  # held-out loss rises in a third
  max_new_tokens: 48

# The SFT model answers these prompts, and a script ranks its samples for the reward model.
rankings:
  data: starter
  limit: 1100
  samples_per_prompt: 4
  max_new_tokens: 40

reward_model:
  learning_rate: 7.0e-4
  eval_fraction: 0.08

ppo:
  data: starter
  max_steps: 44
  learning_rate: 4.0e-4
  max_new_tokens: 32

# For --rounds 2 or more. The reward model is better by then, and worth larger, longer and less noisy steps.
later_rounds:
  ppo:
    max_steps: 70
    batch_size: 128
    learning_rate: 5.0e-4
    gae_lambda: 1.0

evaluation:
  data: starter-held-out
  max_new_tokens: 48
