"""Train a scalar head, and the trunk under it, so that better replies score higher."""

import json
from collections.abc import Callable
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch

from tercet.data.store import Store
from tercet.engine import memory
from tercet.engine.adapters import make_trainable
from tercet.engine.batches import Batches
from tercet.engine.classifiers import REWARD_LABELS, Classifier, Reader, load_classifier
from tercet.engine.configs import is_encoder
from tercet.engine.estimate import Plan
from tercet.engine.folders import Folder
from tercet.engine.loop import Metrics, Trainer
from tercet.engine.models import load_renderer, load_scorer
from tercet.engine.networks import Scorer
from tercet.engine.renderer import Renderer
from tercet.evaluation.stages import stage
from tercet.messages import UserError, say
from tercet.reward_model.figures import Scored, agreement, calibration, length_warning, score_all
from tercet.reward_model.judgements import Judgement, load_judgements, summed_loss
from tercet.settings import JudgementSettings, RewardModelSettings

LORA_RATE = 5e-4
MEASURED = 5000  # held-out records
CURVE_SHARES = (1 / 8, 1 / 4, 1 / 2)  # of the first epoch


def load_reader(model: str, max_length: int | None) -> Renderer | Reader:
    return Reader(model, max_length) if is_encoder(model) else load_renderer(model, max_length)


def fit(
    scorer: Scorer | Classifier,
    split: tuple[Store[Judgement], Store[Judgement]],
    settings: JudgementSettings,
    folder: Folder,
    plan: Plan,
    figures: Callable[[list[Scored]], dict[str, Any]],
) -> dict[str, Any]:
    """Train on the first of `split`. The summary holds `figures` of the second."""
    training, held_out = split[0], split[1].spread(MEASURED)
    if settings.load_in_4bit and isinstance(scorer, Classifier):
        raise UserError("--load-in-4bit is for decoders")
    make_trainable(scorer, settings.lora_rank)
    batches = Batches(training, settings.batch_size, settings)
    trainer = Trainer(scorer, settings, folder, settings.peak_rate(LORA_RATE), batches, plan)
    stops = {round(share * batches.per_epoch) for share in CURVE_SHARES} if settings.learning_curve else set()
    curve = SimpleNamespace(points=[])
    trainer.remember(curve, "points")

    def take_step(step: int) -> Metrics:
        batch = batches.at(step)
        metrics = trainer.update(batch, lambda judgement: judgement.group.tokens, summed_loss, len(batch))
        if step + 1 in stops:
            with trainer.usable():
                point = {"records": (step + 1) * settings.batch_size} | agreement(score_all(scorer, held_out))
            curve.points.append(json.loads(json.dumps(point)))  # a checkpoint takes no NumPy number
        return metrics

    def all_figures() -> dict[str, Any]:
        rows = score_all(scorer, held_out)
        loss = fmean(float(row.judgement.loss(row.scores)) for row in rows) if rows else None
        summary = {"held_out_loss": loss, **figures(rows), "calibration": calibration(rows)}
        whole = {"records": min(len(training), batches.steps * settings.batch_size)} | agreement(rows)
        return summary | ({"learning_curve": [*curve.points, whole]} if settings.learning_curve else {})

    trainer.run(
        "reward model" if isinstance(settings, RewardModelSettings) else "classifier", take_step, ["loss", "accuracy"]
    )
    return trainer.finish(all_figures)


@stage
def train(settings: RewardModelSettings, folder: Folder) -> dict[str, Any]:
    """Write the reward model to `settings.out`, and return its summary."""
    reader = load_reader(settings.model, settings.max_length)
    plan = memory.plan(settings)
    judgements, tally = load_judgements(settings, reader)
    split = judgements.split(settings.eval_fraction)
    torch.manual_seed(settings.seed)
    scorer: Scorer | Classifier
    if isinstance(reader, Renderer):
        scorer = load_scorer(settings.model, reader, settings.precision, settings.lora_rank, **plan.holding)
    else:
        scorer = load_classifier(settings.model, reader, settings.precision, "", REWARD_LABELS, settings.lora_rank)

    def figures(rows: list[Scored]) -> dict[str, Any]:
        """Also shifts the scores, so that the best held-out replies average 0."""
        if best := [float(scores.mean()) for row in rows if len(scores := row.judgement.best(row.scores))]:
            scorer.model.config.reward_offset = -fmean(best)
        summary: dict[str, Any] = {"rows": tally.counts() | {"held_out": len(split[1])}} | agreement(rows)
        if len(settings.data) > 1:
            parts = {name: [row for row in rows if row.source == index] for index, name in enumerate(settings.data)}
            summary["by_source"] = {name: {"held_out": len(part)} | agreement(part) for name, part in parts.items()}
        if warning := length_warning(summary):
            summary["warnings"] = [f"this reward model {warning}"]
            say(f"warning: {summary['warnings'][0]}")
        return summary

    return fit(scorer, split, settings, folder, plan, figures)
