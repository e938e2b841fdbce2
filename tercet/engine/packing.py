"""The packed batch: many sequences in one row, with no padding, and each shared beginning once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

LEAST_SHARED = 1 / 32  # sharing less of a sequence saves less than plain causal attention, which needs no mask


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

    def fed(self) -> "Group":
        """Without each reply's last token, which predicts nothing."""
        return Group(self.prompt, [reply[:-1] for reply in self.replies])

    def trained(self, reply: list[int]) -> list[int]:
        """The places in a reply that carry a loss."""
        return [place for place in range(len(reply)) if place not in self.untrained]


@dataclass
class Segment:
    """A stretch of the row. Its tokens see the earlier ones in it, and the places `before`."""

    start: int
    length: int
    before: list[int]

    @property
    def places(self) -> range:
        return range(self.start, self.start + self.length)


class Row:
    """Sequences as a tree of tokens, laid out in one row: a beginning that they share is there once."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.segments: list[Segment] = []
        self.known = 0  # leading places whose keys and values come from a cache, so that they are not fed
        self._next: dict[tuple[int, int], int] = {}  # (place, token): the place of that token after that place

    def add(self, tokens: list[int]) -> list[int]:
        """Returns the sequence's path: the place of each of its tokens."""
        path: list[int] = []
        place: int | None = -1
        for token in tokens:
            if (place := self._next.get((path[-1] if path else -1, token))) is None:
                break
            path.append(place)
        if len(path) < LEAST_SHARED * len(tokens):
            path = []
        if place is not None and place < self.known:  # the last token's state is wanted, and no cache holds that
            path.pop()
        if new := tokens[len(path) :]:
            segment = Segment(len(self.ids), len(new), path)
            parents = [path[-1] if path else -1, *segment.places[:-1]]
            self._next.update(zip(zip(parents, new, strict=True), segment.places, strict=True))
            self.ids += new
            self.positions += range(len(path), len(tokens))
            self.segments.append(segment)
            return [*path, *segment.places]
        return path

    def mark_known(self) -> None:
        self.known, self.segments = len(self.ids), []

    def inputs(self, device: torch.device) -> Tensor:
        """[2, 1, tokens]: the ids and positions to feed."""
        return torch.tensor([[self.ids[self.known :]], [self.positions[self.known :]]], device=device)


def pack(groups: Sequence[Group]) -> tuple[Row, list[list[int]]]:
    """The row; and for each reply, the places of its prompt's last token and then of its own tokens.

    So paths[r][t] predicts the reply's token t, and paths[r][-1] has seen all of it.
    """
    row = Row()
    return row, [row.add(group.prompt + reply)[len(group.prompt) - 1 :] for group in groups for reply in group.replies]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def micro_batches[Item](items: Sequence[Item], tokens: Callable[[Item], int], budget: int) -> Iterator[list[Item]]:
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
