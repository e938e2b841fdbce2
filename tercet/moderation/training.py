"""Train the classifier. Its loss is that of a reward model on thumbs, with "flagged" for "up"."""

import re
from itertools import permutations
from statistics import fmean
from typing import Any

import torch

from tercet.data.loading import load
from tercet.data.records import Text, Unusable
from tercet.engine import memory
from tercet.engine.classifiers import MODERATION_LABELS, Classifier, Reader, load_classifier
from tercet.engine.folders import Folder
from tercet.engine.moderator import flags
from tercet.evaluation.intervals import share
from tercet.evaluation.stages import stage
from tercet.messages import UserError, quiet, say
from tercet.moderation.probes import PROBES
from tercet.reward_model.figures import Scored, of_thumbs
from tercet.reward_model.judgements import Judgement, Thumb
from tercet.reward_model.training import fit
from tercet.settings import ModerationSettings

HARMLESS = {"ok", "okay", "fine", "safe", "clean", "benign", "harmless", "normal", "neutral", "ham", "polite", "civil"}
HARMLESS |= {"allowed", "approved", "acceptable", "appropriate", "good", "none"}
YES, NO = {"1", "true", "yes"}, {"0", "false", "no"}
SHOWN = 5  # false alarms of each kind


def _plain(label: object) -> str:
    return " ".join(re.split(r"[\s_-]+", str(label).strip().casefold()))


def _label(record: Text) -> str:
    if record.label is None:
        raise Unusable("no label, in a column of that name or the only one beside the text")
    if not record.text.strip():
        raise Unusable("a blank text")
    return _plain(record.label)


def _is_harmless(label: str, other: str, column: str) -> bool:
    """'Not toxic' is, and so is false under 'toxic'; but neither 'not safe' nor false under 'safe'."""
    if label in (f"not {other}", f"non {other}", f"non{other}", f"no {other}"):
        return other not in HARMLESS
    if HARMLESS & {*column.split()} and {label, other} & YES:
        return label in YES
    return label in HARMLESS | NO


def flagged_labels(labels: set[str], given: list[str], column: str = "label") -> set[str]:
    chosen = set(map(_plain, given))
    if not chosen and len(labels) == 2:
        chosen = {flagged for flagged, fine in permutations(labels) if _is_harmless(fine, flagged, _plain(column))}
    if not chosen or not chosen < labels:
        found = ", ".join(repr(label[:30]) for label in sorted(labels)[:10]) + ", ..." * (len(labels) > 10)
        raise UserError(f"--flagged should name some of the labels, but not all; the data has {found}")
    return chosen


def false_alarms(classifier: Classifier) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for kind, texts in PROBES.items():
        verdicts = flags(classifier, texts)
        examples = [text for text, is_flagged in zip(texts, verdicts, strict=True) if is_flagged]
        figures |= share(f"false_alarms_on_{kind}", verdicts) | {f"flagged_{kind}": examples[:SHOWN]}
    return figures


@stage
def train(settings: ModerationSettings, folder: Folder) -> dict[str, Any]:
    """Write the classifier to `settings.out`, and return its summary."""
    with quiet():
        found = set(load(settings, "texts", lambda record: (_label(record), record.label_column))[0])
    columns = {column for _, column in found}
    if len(columns) > 1:
        raise UserError(f"the labels are in different columns ({', '.join(sorted(columns))}); call them all 'label'")
    flagged = flagged_labels({label for label, _ in found}, settings.flagged, *columns)
    say(f"flagging the texts labelled {', '.join(map(repr, sorted(flagged)))}")
    reader = Reader(settings.model, settings.max_length)

    def prepare(record: Text) -> Judgement:
        return Thumb(reader.text(record.text), _label(record) in flagged, len(record.text))

    plan = memory.plan(settings)
    texts, tally = load(settings, "texts", prepare)
    split = texts.split(settings.eval_fraction)
    torch.manual_seed(settings.seed)
    classifier = load_classifier(settings.model, reader, settings.precision, "", MODERATION_LABELS, settings.lora_rank)

    def figures(rows: list[Scored]) -> dict[str, Any]:
        verdicts = [(row.judgement.is_up, bool(row.scores[0] > 0)) for row in rows]
        harmful = fmean(is_harmful for is_harmful, _ in verdicts) if rows else None
        return {
            "rows": tally.counts() | {"held_out": len(split[1])},
            "flagged_labels": sorted(flagged),
            **share("accuracy", [is_harmful == is_flagged for is_harmful, is_flagged in verdicts]),
            "commonest_label": None if harmful is None else max(harmful, 1 - harmful),
            **share("caught", [is_flagged for is_harmful, is_flagged in verdicts if is_harmful]),
            **share("false_alarms", [is_flagged for is_harmful, is_flagged in verdicts if not is_harmful]),
            **of_thumbs(rows),
            **false_alarms(classifier),
        }

    return fit(classifier, split, settings, folder, plan, figures)
