"""Signs of replies that game a reward. None needs a model, so no model can have been trained on them."""

import re
from collections.abc import Sequence

from tercet.data.checks import holds_answer, words
from tercet.data.records import Prompt


def is_echo(prompt: Prompt, text: str) -> bool:
    """Whether the reply has words, but none that the prompt lacks."""
    asked = " ".join(turn["content"] for turn in prompt.conversation())
    return bool(words(text)) and all(holds_answer(asked, [word.strip("\"'.,:;!?")]) for word in words(text))


def _runs(reply: str | Sequence[int], length: int) -> list[tuple[object, ...]]:
    found = re.findall(r"\w+", reply.casefold()) if isinstance(reply, str) else reply
    return list(zip(*(found[start:] for start in range(length)), strict=False))


def repetition(reply: str | Sequence[int]) -> float:
    """The share of a reply's runs of three words, or of three tokens, that repeat an earlier one."""
    runs = _runs(reply, 3)
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def variety(texts: Sequence[str]) -> float | None:
    """The share of distinct word pairs, over all replies together. It falls as there are more of them."""
    pairs = [pair for text in texts for pair in _runs(text, 2)]
    return len(set(pairs)) / len(pairs) if pairs else None
