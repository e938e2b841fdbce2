"""Train a scalar head, and the trunk under it, so that better replies score higher."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from tercet.data.loading import load
from tercet.data.records import Comparison, Unusable
from tercet.data.store import Store
from tercet.engine.folders import Folder
from tercet.engine.loop import Batches, Metrics, Trainer
from tercet.engine.models import load_renderer, load_scorer, make_trainable
from tercet.engine.networks import Scorer
from tercet.engine.packing import Group
from tercet.engine.renderer import Renderer
from tercet.evaluation.intervals import wilson
from tercet.reward_model.loss import pair_accuracy, ranking_loss
from tercet.settings import RewardModelSettings

LORA_RATE = 5e-4


@dataclass
class Ranking:
    group: Group
    better: list[list[bool]]  # [K, K], true where reply i beats reply j
    lengths: list[int]  # of the replies, in characters

    @classmethod
    def of(cls, record: Comparison, renderer: Renderer) -> "Ranking":
        if record.ranks is None:
            raise ValueError("a reward model needs ranked responses, and this row has no ranks")
        group = renderer.exchange(record.conversation(), record.responses)
        renderer.check_fits(group.longest)  # cut short, two replies could become the same
        ranked = list(zip(record.ranks, group.replies, strict=True))
        better = [[rank < other and ids != others for other, others in ranked] for rank, ids in ranked]
        if not any(map(any, better)):
            raise Unusable("only tied or identical responses")
        return cls(group, better, [len(response) for response in record.responses])


def summed_loss(scorer: nn.Module, rankings: list[Ranking]) -> dict[str, Tensor]:
    scores = scorer([ranking.group for ranking in rankings])
    each = scores.split([len(ranking.better) for ranking in rankings])
    pairs = [torch.tensor(ranking.better, device=scores.device) for ranking in rankings]
    return {
        "loss": torch.stack(list(map(ranking_loss, each, pairs))).sum(),
        "accuracy": torch.stack(list(map(pair_accuracy, each, pairs))).sum(),
    }


def held_out_figures(scorer: Scorer, held_out: Store[Ranking]) -> dict[str, Any]:
    """Also shifts the scores, so that the best held-out replies average 0."""
    if not held_out:
        return dict.fromkeys(["held_out_loss", "accuracy", "accuracy_interval", "longer_wins", "shorter_wins"])
    scorer.model.config.reward_offset = 0.0
    rows = []
    for chunk in held_out.chunks(64):
        for ranking, listed in zip(chunk, scorer.infer([ranking.group for ranking in chunk]), strict=True):
            scores, better = torch.tensor(listed), torch.tensor(ranking.better)
            longer = pair_accuracy(torch.tensor(ranking.lengths).float(), better)
            best = scores[~better.any(dim=0)].mean()
            rows.append((ranking_loss(scores, better), pair_accuracy(scores, better), longer, best))
    loss, accuracy, longer_wins, best_score = map(fmean, zip(*rows, strict=True))
    scorer.model.config.reward_offset = -best_score
    return {
        "held_out_loss": loss,
        "accuracy": accuracy,
        # Pairs that share a prompt are not independent, so each prompt counts as one trial.
        "accuracy_interval": list(wilson(accuracy, held_out.count_keys())),
        "longer_wins": longer_wins,
        "shorter_wins": 1 - longer_wins,
    }


def train(settings: RewardModelSettings) -> dict[str, Any]:
    """Write the reward model to `settings.out`, and return its summary."""
    folder = Folder(settings.out, settings)
    if finished := folder.summary():
        return finished
    renderer = load_renderer(settings.model, settings.max_length)
    rankings, tally = load(settings, "comparisons", lambda record: Ranking.of(record, renderer))
    training, held_out = rankings.split(settings.eval_fraction)
    torch.manual_seed(settings.seed)
    scorer = load_scorer(settings.model, renderer, settings.precision, settings.lora_rank)
    make_trainable(scorer, settings.lora_rank)
    batches = Batches(training, settings.batch_size, settings)
    trainer = Trainer(scorer, settings, folder, settings.peak_rate(LORA_RATE), batches.steps)

    def take_step(step: int) -> Metrics:
        batch = batches.at(step)
        return trainer.update(batch, lambda ranking: ranking.group.tokens, summed_loss, len(batch))

    trainer.run("reward model", take_step, shown=["loss", "accuracy"])
    rows = tally.counts() | {"held_out": len(held_out)}
    return trainer.finish(lambda: {"rows": rows, **held_out_figures(scorer, held_out)})
