"""An OpenAI-style API over the one sampler."""

from tercet.serving.app import serve

__all__ = ["serve"]
