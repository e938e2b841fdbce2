"""Apply a reward model."""

from collections.abc import Iterator
from typing import Any

from tercet.data.loading import load
from tercet.data.records import Comparison
from tercet.engine.models import load_renderer, load_scorer
from tercet.engine.packing import Group
from tercet.messages import progress
from tercet.settings import ScoreSettings


def score(settings: ScoreSettings) -> Iterator[dict[str, Any]]:
    """Each row, with `scores` in the order of its `responses`."""
    renderer = load_renderer(settings.model, settings.max_length)

    def prepare(record: Comparison) -> tuple[Comparison, Group]:
        group = renderer.exchange(record.conversation(), record.responses)
        renderer.check_fits(group.longest)
        return record, group

    rows, _ = load(settings, "comparisons", prepare)
    scorer = load_scorer(settings.model, renderer, settings.precision)
    with progress("scoring", len(rows), "row") as bar:
        for chunk in rows.chunks(32):
            for (record, _), scores in zip(chunk, scorer.infer([group for _, group in chunk]), strict=True):
                yield record.as_json() | {"scores": scores}
            bar.update(len(chunk))
