"""Apply a reward model or a classifier."""

from collections.abc import Callable, Iterator
from typing import Any

from tercet.data.loading import load
from tercet.data.records import Prompt, Text
from tercet.data.store import Store
from tercet.engine.configs import is_decoder_scorer
from tercet.engine.models import load_renderer, load_scorer
from tercet.engine.rewards import open_classifier
from tercet.messages import progress
from tercet.reward_model.judgements import exchange
from tercet.settings import ScoreSettings

# Each record with what the model reads of it, and a function that scores a list of the latter.
Prepared = tuple[Store[tuple[Any, Any]], Callable[[list[Any]], list[list[float]]]]


def _for_decoder(settings: ScoreSettings) -> Prepared:
    renderer = load_renderer(settings.model, settings.max_length)
    rows, _ = load(settings, "comparisons", lambda record: (record, exchange(record, renderer)))
    return rows, load_scorer(settings.model, renderer, settings.precision).infer


def _for_classifier(settings: ScoreSettings) -> Prepared:
    def prepare(record: Any) -> tuple[Any, tuple[Prompt, list[str]]]:
        is_text = isinstance(record, Text)  # with several labels only the reply is read, so any prompt will do
        return record, (
            Prompt(prompt="-" if is_text else record.prompt),
            [record.text] if is_text else record.responses,
        )

    classifier = open_classifier(settings.model, settings.precision, settings.max_length)
    rows, _ = load(settings, "comparisons" if len(classifier.labels) == 1 else "replies or texts", prepare)
    return rows, lambda chunk: classifier.rewards([prompt for prompt, _ in chunk], [texts for _, texts in chunk])


def score(settings: ScoreSettings) -> Iterator[dict[str, Any]]:
    """Each row, with `scores` in the order of its `responses`."""
    rows, infer = (_for_decoder if is_decoder_scorer(settings.model) else _for_classifier)(settings)
    with progress("scoring", len(rows), "row") as bar:
        for chunk in rows.chunks(32):
            for (record, _), scores in zip(chunk, infer([read for _, read in chunk]), strict=True):
                yield record.as_json() | {"scores": scores}
            bar.update(len(chunk))
