"""The packed batch: many sequences in one row, with no padding, and each prompt once for all its replies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")


@dataclass
class Group:
    """A prompt and its replies, as token ids."""

    prompt: list[int]
    replies: list[list[int]]
    untrained: set[int] = field(default_factory=set)  # places in a reply that hold later user turns

    @property
    def tokens(self) -> int:
        return len(self.prompt) + sum(map(len, self.replies))

    @property
    def longest(self) -> int:
        return len(self.prompt) + max(map(len, self.replies), default=0)

    def trained(self, reply: list[int]) -> list[int]:
        """The places in a reply that carry a loss."""
        return [place for place in range(len(reply)) if place not in self.untrained]


@dataclass
class Segment:
    """A stretch of the row. Its tokens see the earlier ones in it, and all of its prompt's."""

    start: int
    length: int
    prompt: "Segment | None" = None

    @property
    def places(self) -> range:
        return range(self.start, self.start + self.length)


@dataclass
class Packed:
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]; every reply counts on from the end of its prompt
    segments: list[Segment]
    # For each reply: the row places of its prompt's last token, then of its own tokens.
    # So paths[r][t] predicts the reply's token t, and paths[r][-1] has seen all of it.
    paths: list[list[int]]


def pack(groups: Sequence[Group], device: torch.device) -> Packed:
    ids: list[int] = []
    positions: list[int] = []
    segments: list[Segment] = []
    paths = []

    def append(tokens: list[int], prompt: Segment | None = None) -> Segment:
        segment = Segment(len(ids), len(tokens), prompt)
        first = prompt.length if prompt else 0
        ids.extend(tokens)
        positions.extend(range(first, first + len(tokens)))
        if tokens:
            segments.append(segment)
        return segment

    for group in groups:
        if len(group.replies) == 1:  # nothing to share, so one causal stretch serves
            whole = append(group.prompt + group.replies[0])
            paths.append(list(whole.places[len(group.prompt) - 1 :]))
            continue
        prompt = append(group.prompt)
        distinct = {reply: append(list(reply), prompt) for reply in dict.fromkeys(map(tuple, group.replies))}
        paths += [[prompt.places[-1], *distinct[tuple(reply)].places] for reply in group.replies]
    return Packed(torch.tensor(ids, device=device), torch.tensor(positions, device=device), segments, paths)


def micro_batches(items: Sequence[Item], tokens: Callable[[Item], int], budget: int) -> Iterator[list[Item]]:
    """Runs of whole items, in order, of about equal size and within the budget unless one item exceeds it."""
    sizes = [tokens(item) for item in items]
    total = sum(sizes)
    even_share = total / max(1, -(-total // budget))
    batch: list[Item] = []
    used = 0
    for item, size in zip(items, sizes, strict=True):
        if batch and (used >= even_share or used + size > budget):
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += size
    if batch:
        yield batch
