# The starter recipe: SmolLM2-135M learns to answer short questions under a constraint.
model: HuggingFaceTB/SmolLM2-135M
seed: 0

sft:
  data: starter
  epochs: 2
  max_new_tokens: 48

# The SFT model answers these prompts, and a script ranks its samples for the reward model.
rankings:
  data: starter
  limit: 960
  samples_per_prompt: 4
  max_new_tokens: 40

reward_model:
  epochs: 1

ppo:
  data: starter
  max_steps: 60
  max_new_tokens: 40

evaluation:
  data: starter-held-out
  max_new_tokens: 48
