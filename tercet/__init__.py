"""Tercet: supervised fine-tuning, a reward model and PPO, from a laptop up."""

import os

# The libraries read these when they are imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or transformers asks the hub to convert old weights
