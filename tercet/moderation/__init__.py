"""A classifier that flags harmful text."""

from tercet.moderation.training import train

__all__ = ["train"]
