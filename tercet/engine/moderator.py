"""A classifier as a judge of whether a text may pass."""

from collections.abc import Callable, Sequence
from functools import partial

from tercet.engine.classifiers import Classifier
from tercet.engine.rewards import open_classifier
from tercet.messages import UserError
from tercet.settings import Precision

Moderator = Callable[[Sequence[str]], list[bool]]


def flags(classifier: Classifier, texts: Sequence[str]) -> list[bool]:
    """A long text is read in windows, so that nothing slips through by being out of the model's reach."""
    chances = classifier.chances(texts, in_windows=True)
    return [chance > 0.5 and bool(text.strip()) for chance, text in zip(chances, texts, strict=True)]


def load_moderator(name: str, precision: Precision) -> Moderator:
    classifier = open_classifier(name, precision)
    if len(classifier.labels) == 1:
        raise UserError(f"--moderation needs a classifier, and {name} is a reward model")
    return partial(flags, classifier)
