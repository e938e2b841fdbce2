"""Stage 1: supervised fine-tuning on demonstrations."""

from tercet.sft.training import train

__all__ = ["train"]
