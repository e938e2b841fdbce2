"""Plain text as a language model's training data: for PPO-ptx, and for perplexity."""

import math

from tercet.data.loading import load
from tercet.data.records import Text, Unusable
from tercet.data.store import Store
from tercet.engine.networks import Policy
from tercet.engine.packing import Group
from tercet.engine.renderer import Renderer
from tercet.settings import DataSettings

WINDOW = 128  # tokens predicted from one start


def load_texts(sources: list[str], renderer: Renderer, limit: int | None = None) -> Store[list[Group]]:
    """Each text as windows, which between them predict every token but its first."""
    size = min(WINDOW, renderer.context - 1)

    def windows(record: Text) -> list[Group]:
        ids = renderer.text_ids(record.text)
        if len(ids) < 2:
            raise Unusable("fewer than two tokens")
        return [Group([ids[start - 1]], [ids[start : start + size]]) for start in range(1, len(ids), size)]

    return load(DataSettings(data=sources, limit=limit), "texts", windows)[0]


def mean_loss(policy: Policy, records: Store[list[Group]]) -> float | None:
    """Cross-entropy per trained token, in nats."""
    total, tokens = 0.0, 0
    for chunk in records.chunks(256):
        log_probs = policy.infer([group for groups in chunk for group in groups], values=False).log_probs
        total, tokens = total - float(log_probs.sum()), tokens + len(log_probs)
    return total / tokens if tokens else None


def perplexity(policy: Policy, texts: Store[list[Group]]) -> float | None:
    loss = mean_loss(policy, texts)
    return None if loss is None else math.exp(loss)
