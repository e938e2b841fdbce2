"""What a reward model learns from, as token ids: rankings of several replies, and thumbs on one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tercet.data.loading import Tally, load
from tercet.data.records import Comparison, Rating, Unusable
from tercet.data.store import Store
from tercet.engine.classifiers import Reader
from tercet.engine.packing import Group
from tercet.engine.renderer import Renderer
from tercet.messages import UserError
from tercet.reward_model.loss import pair_accuracy, ranking_loss, thumb_loss
from tercet.settings import DataSettings


@dataclass
class Ranking:
    group: Group
    better: list[list[bool]]  # [K, K], true where reply i beats reply j
    lengths: list[int]  # of the replies, in characters

    def loss(self, scores: Tensor) -> Tensor:
        return ranking_loss(scores, torch.tensor(self.better, device=scores.device))

    def accuracy(self, scores: Tensor) -> Tensor:
        return pair_accuracy(scores, torch.tensor(self.better, device=scores.device))

    def best(self, scores: Tensor) -> Tensor:
        return scores[~torch.tensor(self.better).any(dim=0)]

    def leans(self, scores: Tensor) -> Tensor:
        """The log-odds that the scores give to each true verdict."""
        return (scores[:, None] - scores)[torch.tensor(self.better)]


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


def _judgement(record: Comparison | Rating, reader: Renderer | Reader) -> Judgement:
    if isinstance(record, Rating):
        return Thumb(exchange(record, reader), record.label, len(record.response))
    if record.ranks is None:
        raise ValueError("a reward model needs ranked responses or a label, and this row has no ranks")
    group = exchange(record, reader)
    ranked = list(zip(record.ranks, group.replies, strict=True))
    better = [[rank < other and ids != others for other, others in ranked] for rank, ids in ranked]
    if not any(map(any, better)):
        raise Unusable("only tied or identical responses")
    return Ranking(group, better, [len(response) for response in record.responses])


def load_judgements(settings: DataSettings, reader: Renderer | Reader) -> tuple[Store[Judgement], Tally]:
    seen: set[Any] = set()

    def prepare(record: Comparison | Rating) -> Judgement:
        judgement = _judgement(record, reader)
        seen.add(judgement.is_up if isinstance(judgement, Thumb) else "ranking")
        return judgement

    loaded = load(settings, "judgements", prepare)
    if seen in ({True}, {False}):
        raise UserError(f"every thumb is {'up' if True in seen else 'down'}; a reward model needs some of each")
    return loaded


def summed_loss(scorer: nn.Module, judgements: list[Judgement]) -> dict[str, Tensor]:
    groups = [judgement.group for judgement in judgements]
    scored = list(zip(judgements, scorer(groups).split([len(group.replies) for group in groups]), strict=True))
    return {
        "loss": torch.stack([judgement.loss(scores) for judgement, scores in scored]).sum(),
        "accuracy": torch.stack([judgement.accuracy(scores) for judgement, scores in scored]).sum(),
    }
