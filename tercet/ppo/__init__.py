"""Stage 3: proximal policy optimisation against a reward."""

from tercet.ppo.training import train

__all__ = ["train"]
