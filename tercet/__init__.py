"""Tercet: supervised fine-tuning, a reward model and PPO, from a laptop up."""
