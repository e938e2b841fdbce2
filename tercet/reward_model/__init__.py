"""Stage 2: a reward model from ranked comparisons, and scoring with it."""

from tercet.reward_model.scoring import score
from tercet.reward_model.training import train

__all__ = ["score", "train"]
