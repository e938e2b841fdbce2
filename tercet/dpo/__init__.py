"""DPO, the usual alternative to a reward model and PPO, through TRL's trainer."""

from tercet.dpo.training import train

__all__ = ["train"]
