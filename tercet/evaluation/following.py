"""How well a model follows prompts that carry checks and accepted answers."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from tercet.data.checks import holds_answer
from tercet.data.records import Prompt
from tercet.engine.replies import Reply, sample_replies
from tercet.evaluation.intervals import paired_difference, share
from tercet.settings import SampleSettings

Judged = dict[str, Any]
RATES = ("followed", "correct", "stopped")


def judge(prompt: Prompt, reply: Reply) -> Judged:
    """`followed` and `correct` are None for a prompt with nothing to check them against."""
    passed = all(check.passes(reply.text) for check in prompt.checks)
    return {
        "prompt": prompt.prompt,
        "response": reply.text,
        "constraint": "+".join(check.kind for check in prompt.checks),
        "followed": passed and reply.stopped if prompt.checks else None,
        "correct": holds_answer(reply.text, prompt.answers) if prompt.answers else None,
        "stopped": reply.stopped,
        "tokens": reply.tokens,
    }


def judged_replies(settings: SampleSettings, label: str) -> list[Judged]:
    return [judge(prompt, replies[0]) for prompt, replies in sample_replies(settings, label)]


def _known(rows: list[Judged], rate: str) -> list[bool]:
    return [row[rate] for row in rows if row[rate] is not None]


def summarise(rows: list[Judged]) -> dict[str, Any]:
    summary: dict[str, Any] = {"n": len(rows), "tokens": fmean(row["tokens"] for row in rows)}
    for rate in RATES:
        summary |= share(rate, _known(rows, rate))
    by_constraint = defaultdict(list)
    for row in rows:
        if row["constraint"]:
            by_constraint[row["constraint"]].append(row["followed"])
    return summary | {"followed_by_constraint": {kind: fmean(of) for kind, of in sorted(by_constraint.items())}}


def changes(before: list[Judged], after: list[Judged]) -> dict[str, dict[str, float]]:
    return {
        rate: paired_difference(_known(before, rate), _known(after, rate)) for rate in RATES if _known(before, rate)
    }
