"""The `data check` command: what training would make of some data, through the stages' own preparation."""

import json
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, permutations
from typing import Any

import numpy as np
import torch

from tercet import sft
from tercet.data.converting import own_use
from tercet.data.loading import Tally, prepared
from tercet.data.records import Comparison, Rating, Record, Text
from tercet.data.rows import Names
from tercet.data.store import Store, stable_hash
from tercet.engine.classifiers import Reader
from tercet.engine.packing import Group
from tercet.engine.renderer import Renderer
from tercet.engine.replies import prepare_prompt
from tercet.evaluation.intervals import auc
from tercet.messages import UserError, progress
from tercet.reward_model.judgements import Ranking, Thumb, prepare_judgement
from tercet.reward_model.training import load_reader
from tercet.settings import MOST_DROPPED, CheckSettings, Use

PLACES = 10  # shown for each finding
MARKS = "⟦⟧"
LEGENDS = {"demonstrations": "the trained tokens", "comparisons": "the scored replies"}


def _hash(*parts: Any) -> int:
    return stable_hash(json.dumps(parts))


def _opening(record: Any) -> int:
    return stable_hash((replace(record, split_group=None) if isinstance(record, Record) else record).split_key())


def _verdicts(record: Any) -> Iterator[tuple[int, int]]:
    """Each question that the record settles, and its answer."""
    match record:
        case Comparison(ranks=list(ranks)):
            prompt = _hash(record.conversation())
            for (rank, won), (other, lost) in permutations(zip(ranks, map(_hash, record.responses), strict=True), 2):
                if rank < other and won != lost:
                    yield _hash(prompt, sorted([won, lost])), won
        case Rating():
            yield _hash(record.conversation(), record.response), record.label
        case Text(label=bool() | int() | str()):
            yield _hash(record.text), _hash(record.label)


def _marked(group: Group, reader: Renderer | Reader, use: Use) -> str:
    def text(ids: list[int]) -> str:
        return reader.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def reply(ids: list[int]) -> str:
        runs = groupby(enumerate(ids), lambda token: token[0] not in group.untrained)
        pieces = ((is_marked, text([token for _, token in run])) for is_marked, run in runs)
        return "".join(piece.join(MARKS) if is_marked and use in LEGENDS else piece for is_marked, piece in pieces)

    return text(group.prompt) + "\n  or ".join(map(reply, group.replies))


class Survey:
    """Keeps a few numbers of each record, so that a million fit in memory."""

    def __init__(self, settings: CheckSettings, use: Use):
        self.settings, self.use = settings, use
        self.reader = load_reader(settings.model, settings.max_length)
        if isinstance(self.reader, Reader) and use in ("demonstrations", "prompts"):
            raise UserError(f"{settings.model} is an encoder, which reads comparisons and texts but not {use}")
        self.tokens, self.contents, self.openings, self.verdicts = (array("Q") for _ in range(4))
        self.longer_wins, self.thumbs = array("d"), array("q")
        self.example = ""

    def add(self, record: Any) -> None:
        groups = self._render(record)
        self.example = self.example or _marked(groups[0], self.reader, self.use)
        self.verdicts.extend(number for verdict in _verdicts(record) for number in (*verdict, len(self.tokens)))
        self.tokens.append(max(group.longest for group in groups))
        self.contents.append(_hash(record.as_json() | {"split_group": None}))
        self.openings.append(_opening(record))

    def contradicted(self) -> np.ndarray:
        """The records that settle some question otherwise than another record does."""
        verdicts = np.asarray(self.verdicts).reshape(-1, 3)
        questions, answers = np.unique(np.unique(verdicts[:, :2], axis=0)[:, 0], return_counts=True)
        return np.unique(verdicts[np.isin(verdicts[:, 0], questions[answers > 1]), 2])

    def length_rule(self) -> dict[str, float]:
        figures = {"longer_wins": float(np.mean(self.longer_wins))} if self.longer_wins else {}
        if len({*self.thumbs[1::2]}) == 2:
            figures["length_auc"] = auc(self.thumbs[::2].tolist(), list(map(bool, self.thumbs[1::2])))[0]
        return figures

    def _render(self, record: Any) -> list[Group]:
        reader: Any = self.reader
        if self.use == "demonstrations":
            return sft.training.prepare(record, reader)
        if self.use == "prompts":
            return [Group(prepare_prompt(record, reader, self.settings.max_new_tokens).ids, [])]
        if self.use == "texts":
            return [reader.text(record.text) if isinstance(reader, Reader) else Group(reader.text_ids(record.text), [])]
        match judgement := prepare_judgement(record, reader):
            case Ranking():
                self.longer_wins.append(float(judgement.accuracy(torch.tensor(judgement.lengths).float())))
            case Thumb():
                self.thumbs.extend([judgement.length, judgement.is_up])
        return [judgement.group]


def check(settings: CheckSettings) -> dict[str, Any]:
    use = settings.as_ or own_use(settings)
    survey, tally, names = Survey(settings, use), Tally(most_places=PLACES), Names(settings.columns, settings.roles)
    records = prepared(settings, "judgements" if use == "comparisons" else use, survey.add, tally, names)
    with progress("reading", None, "record", records, delay=5) as counted:
        places: Store[str] = Store.write((keys, source, tally.place) for keys, source, _ in counted)

    def finding(indices: np.ndarray) -> dict[str, Any]:
        return {"count": len(indices), "places": [places[index] for index in indices[:PLACES]]}

    def by_reason(counts: Counter[str]) -> dict[str, Any]:
        return {why: {"count": n, "places": tally.places[why][:PLACES]} for why, n in counts.most_common()}

    report: dict[str, Any] = {"layouts": dict(tally.layouts), "as": use, **tally.counts(), "records": tally.records}
    report |= {"reasons": by_reason(tally.dropped), "shortened": by_reason(tally.shortened)}
    if not tally.records:
        return report | {"refusal": f"there are no usable {use}"}
    firsts = np.unique(survey.contents, return_index=True)[1]
    quantiles = np.quantile(survey.tokens, [0, 0.5, 0.95, 1], method="nearest").tolist()
    report |= {
        "refusal": tally.refusal(MOST_DROPPED),
        "model": settings.model,
        "tokens": dict(zip(("least", "median", "95%", "most"), quantiles, strict=True)),
        "duplicates": finding(np.setdiff1d(np.arange(tally.records), firsts)),
        "contradictions": finding(survey.contradicted()),
    }
    if settings.against:
        found = prepared(replace(settings, data=settings.against, limit=None), "prompts", _opening, Tally(), names)
        seen = np.fromiter((opening for _, _, opening in found), np.uint64)
        report["overlap"] = finding(np.flatnonzero(np.isin(survey.openings, seen)))
    return report | survey.length_rule() | {"example": survey.example}


def as_text(report: dict[str, Any]) -> str:
    def where(finding: dict[str, Any]) -> str:
        more = "; ..." * (finding["count"] > len(finding["places"]) == PLACES)
        return f" ({'; '.join(finding['places'])}{more})" if finding["places"] else ""

    lines = [f"Layout: {name}, in {count} rows" for name, count in report["layouts"].items()]
    lines.append("Rows: read {read}, kept {kept}, dropped {dropped}; they make {records} {as}".format(**report))
    lines += [f"  {one['count']} dropped with {why}{where(one)}" for why, one in report["reasons"].items()]
    lines += [f"  {one['count']} kept, but {why}{where(one)}" for why, one in report["shortened"].items()]
    if report["records"]:
        lengths = ", ".join(f"{name} {count}" for name, count in report["tokens"].items())
        lines.append(f"Tokens in a kept record, for {report['model']}: {lengths}")
    titles = {
        "duplicates": "Duplicates",
        "contradictions": "In contradiction",
        "overlap": "Also in the evaluation data",
    }
    lines += [
        f"{title}: {report[name]['count']}{where(report[name])}" for name, title in titles.items() if name in report
    ]
    if "longer_wins" in report:
        lines.append(f"Length alone: the longer reply wins {report['longer_wins']:.0%} of pairs; 50% is chance")
    if "length_auc" in report:
        lines.append(f"Length alone: it predicts a thumb up with an AUC of {report['length_auc']:.2f}; 0.50 is chance")
    if report["refusal"]:
        lines.append(f"Training would refuse: {report['refusal']}")
    if "example" in report:
        legend = f", with {LEGENDS[report['as']].join(MARKS)} marked" if report["as"] in LEGENDS else ""
        lines.append(f"\nThe first record as the model sees it{legend}:\n{report['example']}")
    # The data's own control characters must not steer the terminal.
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in "\n".join(lines))
