"""How good a reward model is on held-out judgements, and whether a rule about length would do as well."""

from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.data.store import Store
from tercet.engine.classifiers import Classifier
from tercet.engine.networks import Scorer
from tercet.evaluation.intervals import auc, mean_interval, wilson
from tercet.files import read_json
from tercet.reward_model.judgements import Judgement, Ranking, Thumb

Figures = dict[str, Any]
BINS = 5  # of the calibration curve


class Scored(NamedTuple):
    judgement: Any
    scores: Tensor  # before the shift
    key: int  # of its conversation
    source: int


def score_all(scorer: Scorer | Classifier, judgements: Store[Judgement]) -> list[Scored]:
    with scorer.frozen():
        chunks = (scorer.infer([one.group for one in chunk]) for chunk in judgements.chunks(64))  # type: ignore[misc]
        scores = [torch.tensor(row) - scorer.offset for chunk in chunks for row in chunk]
    return list(map(Scored, judgements, scores, judgements.conversations(), judgements.column("source")))


def _of_rankings(rows: list[Scored]) -> Figures:
    if not rows:
        return dict.fromkeys(["accuracy", "accuracy_interval", "longer_wins", "shorter_wins"])
    right = np.array([float(row.judgement.accuracy(row.scores)) for row in rows])
    longer = np.array([float(row.judgement.accuracy(torch.tensor(row.judgement.lengths).float())) for row in rows])
    margins = (right - (longer if longer.mean() >= 0.5 else 1 - longer)).tolist()
    # Pairs that share a conversation are not independent, so each conversation counts as one trial.
    conversations = np.unique([row.key for row in rows], return_inverse=True)[1].tolist()
    return {
        "accuracy": fmean(right),
        "accuracy_interval": list(wilson(fmean(right), len(set(conversations)))),
        "longer_wins": fmean(longer),
        "shorter_wins": 1 - fmean(longer),
        "over_length_rule": fmean(margins),
        "over_length_rule_interval": list(mean_interval(margins, conversations, bounds=(-1.0, 1.0))),
    }


def of_thumbs(rows: list[Scored]) -> Figures:
    ups = [row.judgement.is_up for row in rows]
    if len(set(ups)) < 2:
        return dict.fromkeys(["auc", "auc_interval", "length_auc"]) if rows else {}
    area, *interval = auc([float(row.scores[0]) for row in rows], ups)
    by_length = auc([row.judgement.length for row in rows], ups)[0]
    return {"auc": area, "auc_interval": interval, "length_auc": max(by_length, 1 - by_length)}


def agreement(rows: list[Scored]) -> Figures:
    rankings, thumbs = ([row for row in rows if isinstance(row.judgement, kind)] for kind in (Ranking, Thumb))
    return _of_rankings(rankings) | of_thumbs(thumbs)


def calibration(rows: list[Scored]) -> list[Figures]:
    """The model's confidence in its own verdicts, in bands, and how often those were right."""
    lean = torch.cat([torch.zeros(0), *(row.judgement.leans(row.scores) for row in rows)])
    confidence, right = lean.abs().sigmoid(), (lean.sign() + 1) / 2
    bands = ((2 * confidence - 1) * BINS).long().clamp(max=BINS - 1)
    return [
        {"confidence": float(confidence[chosen].mean()), "right": float(right[chosen].mean()), "n": int(chosen.sum())}
        for chosen in (bands == band for band in bands.unique())
    ]


def length_warning(figures: Figures) -> str | None:
    """What to tell someone who is about to optimise against a reward model with these figures."""
    if figures.get("accuracy") is not None:
        name, own, rule = "accuracy", figures["accuracy"], max(figures["longer_wins"], figures["shorter_wins"])
        is_clear = figures.get("over_length_rule_interval", [figures["accuracy_interval"][0] - rule])[0] > 0
    elif figures.get("auc") is not None:
        name, own, rule = "AUC", figures["auc"], figures["length_auc"]
        is_clear = figures["auc_interval"][0] > rule
    else:
        return None
    verdict = "does no better than" if own <= rule else "cannot be told apart from"
    figure = f"held-out {name} {own:.2f} against {rule:.2f}"
    return None if is_clear else f"{verdict} a length rule ({figure}), so PPO may only change the replies' length"


def length_warnings(rewards: list[str]) -> list[str]:
    """For those rewards that are Tercet's reward models."""
    summaries = {name: read_json(path) for name in rewards if (path := Path(name, "summary.json")).is_file()}
    found = {name: length_warning(summary) for name, summary in summaries.items() if "longer_wins" in summary}
    return [f"the reward model {name} {warning}" for name, warning in found.items() if warning]
