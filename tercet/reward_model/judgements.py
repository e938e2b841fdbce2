"""What a reward model learns from, as token ids: rankings of several replies, and thumbs on one."""

import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from tercet.data.loading import Tally, load
from tercet.data.records import Comparison, Rating, Unwanted
from tercet.data.store import Store, stable_hash
from tercet.engine.classifiers import Encoded, Reader
from tercet.engine.packing import Group
from tercet.engine.renderer import Renderer
from tercet.messages import UserError
from tercet.reward_model.loss import margins, pair_accuracy, ranking_loss, thumb_loss
from tercet.settings import DataSettings

MERGED_REPLIES = 16


@dataclass
class Ranking:
    group: Group
    better: Sequence[Sequence[int]]  # [K, K], how often reply i beat reply j
    lengths: list[int]  # of the replies, in characters

    def loss(self, scores: Tensor) -> Tensor:
        return ranking_loss(scores, torch.tensor(self.better, device=scores.device))

    def accuracy(self, scores: Tensor) -> Tensor:
        return pair_accuracy(scores, torch.tensor(self.better, device=scores.device))

    def best(self, scores: Tensor) -> Tensor:
        return scores[~torch.tensor(self.better).bool().any(dim=0)]

    def leans(self, scores: Tensor) -> Tensor:
        """The log-odds that the scores give to each true verdict."""
        return margins(scores, torch.tensor(self.better))


@dataclass
class Thumb:
    group: Group
    is_up: bool
    length: int

    def loss(self, scores: Tensor) -> Tensor:
        return thumb_loss(scores[0], self.is_up)

    def accuracy(self, scores: Tensor) -> Tensor:
        return ((scores[0] > 0) == self.is_up).float()

    def best(self, scores: Tensor) -> Tensor:
        return scores[: self.is_up]

    def leans(self, scores: Tensor) -> Tensor:
        return scores if self.is_up else -scores


Judgement = Ranking | Thumb


def exchange(record: Comparison | Rating, reader: Renderer | Reader) -> Group:
    group = reader.exchange(
        record.conversation(), [record.response] if isinstance(record, Rating) else record.responses
    )
    if isinstance(reader, Renderer):
        reader.check_fits(group.longest)  # cut short, two replies could become the same
    return group


def prepare_judgement(record: Comparison | Rating, reader: Renderer | Reader) -> Judgement:
    if isinstance(record, Rating):
        return Thumb(exchange(record, reader), record.label, len(record.response))
    group = exchange(record, reader)
    ranked = list(zip(record.ranks or [], group.replies, strict=True))
    better = [[rank < other and ids != others for other, others in ranked] for rank, ids in ranked]
    if not any(map(any, better)):
        raise Unwanted("only tied or identical responses")
    return Ranking(group, better, [len(response) for response in record.responses])


def _one_ranking(pairs: list[Ranking]) -> Ranking:
    """Each distinct reply once. A verdict that was given twice counts twice."""
    places: dict[tuple[int, ...], int] = {}
    sources: list[tuple[Ranking, int]] = []  # of each distinct reply: its pair, and its side of it
    for pair, side in product(pairs, range(2)):
        if places.setdefault(tuple(pair.group.replies[side]), len(places)) == len(sources):
            sources.append((pair, side))
    better = [[0] * len(places) for _ in places]
    for pair in pairs:
        winner, loser = pair.group.replies if pair.better[0][1] else reversed(pair.group.replies)
        better[places[tuple(winner)]][places[tuple(loser)]] += 1
    group = replace(pairs[0].group, replies=[pair.group.replies[side] for pair, side in sources])
    if isinstance(group, Encoded) and group.types:
        group.types = [cast(Encoded, pair.group).types[side] for pair, side in sources]
    return Ranking(group, better, [pair.lengths[side] for pair, side in sources])


def _merge_pairs(judgements: Iterator[Any]) -> Iterator[Judgement]:
    """Pairs of one prompt become rankings, so that the prompt and each reply are computed once."""
    pairs = [next(judgements)]
    replies = {*map(tuple, pairs[0].group.replies)}
    for pair in judgements:
        if len(replies := replies | {*map(tuple, pair.group.replies)}) > MERGED_REPLIES:
            yield _one_ranking(pairs)
            pairs, replies = [], {*map(tuple, pair.group.replies)}
        pairs.append(pair)
    yield _one_ranking(pairs) if len(pairs) > 1 else pairs[0]


def load_judgements(settings: DataSettings, reader: Renderer | Reader) -> tuple[Store[Judgement], Tally]:
    seen: set[Any] = set()
    groups = array("Q")  # equal for the pairs of one prompt

    def prepare(record: Comparison | Rating) -> Judgement:
        judgement = prepare_judgement(record, reader)
        is_pair = len(judgement.group.replies) == 2
        groups.append(stable_hash(json.dumps(record.conversation())) if is_pair else len(groups))
        seen.add(judgement.is_up if isinstance(judgement, Thumb) else "ranking")
        return judgement

    store, tally = load(settings, "judgements", prepare)
    if seen in ({True}, {False}):
        raise UserError(f"every thumb is {'up' if True in seen else 'down'}; a reward model needs some of each")
    return store.merged(np.asarray(groups), _merge_pairs), tally


def summed_loss(scorer: nn.Module, judgements: list[Judgement]) -> dict[str, Tensor]:
    groups = [judgement.group for judgement in judgements]
    scored = list(zip(judgements, scorer(groups).split([len(group.replies) for group in groups]), strict=True))
    return {
        "loss": torch.stack([judgement.loss(scores) for judgement, scores in scored]).sum(),
        "accuracy": torch.stack([judgement.accuracy(scores) for judgement, scores in scored]).sum(),
    }
