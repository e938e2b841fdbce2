"""Plain text as a language model's training data: for PPO-ptx, and for perplexity."""

import math
from collections.abc import Iterable
from itertools import batched, chain

from tercet.data.loading import load
from tercet.data.records import Text, Unusable
from tercet.data.store import Store
from tercet.engine.networks import Policy
from tercet.engine.packing import Group
from tercet.engine.renderer import Renderer
from tercet.settings import DataSettings

WINDOW = 128  # tokens predicted from one start


def _windows(record: Text, renderer: Renderer) -> list[Group]:
    """Between them they predict every token of the text but its first."""
    ids, size = renderer.text_ids(record.text), min(WINDOW, renderer.context - 1)
    return [Group([ids[start - 1]], [ids[start : start + size]]) for start in range(1, len(ids), size)]


def load_texts(sources: list[str], renderer: Renderer, limit: int | None = None) -> Store[list[Group]]:
    def prepare(record: Text) -> list[Group]:
        if not (windows := _windows(record, renderer)):
            raise Unusable("fewer than two tokens")
        return windows

    return load(DataSettings(data=sources, limit=limit), "texts", prepare)[0]


def mean_loss(policy: Policy, records: Iterable[list[Group]]) -> float | None:
    """Cross-entropy per trained token, in nats."""
    total, tokens, groups = 0.0, 0, chain.from_iterable(records)
    for chunk in batched(groups, 256):
        log_probs = policy.infer(chunk, values=False).log_probs
        total, tokens = total - float(log_probs.sum()), tokens + len(log_probs)
    return total / tokens if tokens else None


def perplexity(policy: Policy, texts: Iterable[Text]) -> float | None:
    loss = mean_loss(policy, (_windows(text, policy.renderer) for text in texts))
    return None if loss is None else math.exp(loss)
