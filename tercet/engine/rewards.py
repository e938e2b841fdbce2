"""A reward: a reward model, a classifier or the user's function. All read text, so tokenizers need not match."""

import math
from collections.abc import Callable, Sequence
from itertools import chain

from tercet.data.records import Prompt
from tercet.engine.classifiers import MODERATION_LABELS, Classifier, Reader, load_classifier
from tercet.engine.configs import is_decoder_scorer, split_label
from tercet.engine.models import load_renderer, load_scorer
from tercet.engine.packing import Group
from tercet.engine.user_code import import_function, is_function
from tercet.messages import RewardFailed, UserError
from tercet.settings import Precision

# For each prompt, its responses; the result has the same shape.
Reward = Callable[[list[Prompt], list[list[str]]], list[list[float]]]


def _keep_ends(group: Group, context: int) -> Group:
    """Shorten an exchange that overflows the reward model: the oldest part of the prompt goes first."""
    replies = [reply[1 - context :] for reply in group.replies]
    return Group(group.prompt[max(map(len, replies)) - context :], replies)


def _model_reward(name: str, precision: Precision, by_layer: bool) -> Reward:
    renderer = load_renderer(name)
    scorer = load_scorer(name, renderer, precision, by_layer=by_layer)

    def reward(prompts: list[Prompt], responses: list[list[str]]) -> list[list[float]]:
        groups = map(renderer.exchange, [prompt.conversation() for prompt in prompts], responses)
        return scorer.infer([_keep_ends(group, renderer.context) for group in groups])

    return reward


def _function_reward(name: str) -> Reward:
    function = import_function(name)

    def reward(prompts: list[Prompt], responses: list[list[str]]) -> list[list[float]]:
        repeated = [prompt.prompt for prompt, texts in zip(prompts, responses, strict=True) for _ in texts]
        result = function(repeated, [*chain(*responses)])
        try:
            scores = [float(score) for score in result]
        except Exception as error:  # a generator runs only now
            raise RewardFailed(f"the reward {name} should give a list of numbers: {error!r}") from error
        if len(scores) != len(repeated):
            raise RewardFailed(f"the reward {name} gave {len(scores)} scores for {len(repeated)} responses")
        each = iter(scores)
        return [[next(each) for _ in texts] for texts in responses]

    return reward


def open_classifier(name: str, precision: Precision, max_length: int | None = None) -> Classifier:
    """`name` may end in :LABEL."""
    model, label = split_label(name)
    return load_classifier(model, Reader(model, max_length), precision, label)


def _load(name: str, precision: Precision, weight: float, by_layer: bool) -> Reward:
    if is_function(name):
        return _function_reward(name)
    if is_decoder_scorer(name):
        return _model_reward(name, precision, by_layer)
    classifier = open_classifier(name, precision)
    if classifier.labels == MODERATION_LABELS and weight > 0 and not split_label(name)[1]:
        raise UserError(f"{name} would reward flagged replies; give it a negative weight, or write {name}:fine")
    return classifier.rewards


def load_reward(name: str, precision: Precision, weight: float = 1.0, by_layer: bool = False) -> Reward:
    unchecked = _load(name, precision, weight, by_layer)

    def reward(prompts: list[Prompt], responses: list[list[str]]) -> list[list[float]]:
        scores = unchecked(prompts, responses)
        if not all(map(math.isfinite, chain(*scores))):
            raise RewardFailed(f"the reward {name} gave a score that is not finite")
        return scores

    return reward


class Mixture:
    """A weighted sum of rewards."""

    def __init__(self, names: Sequence[str], weights: Sequence[float], precision: Precision, by_layer: bool = False):
        self.weights = dict(zip(names, weights or [1.0] * len(names), strict=True))
        self.rewards = {name: load_reward(name, precision, weight, by_layer) for name, weight in self.weights.items()}

    def parts(self, prompts: list[Prompt], responses: list[list[str]]) -> list[dict[str, float]]:
        """For each response in turn, its unweighted score from each reward."""
        columns = [chain(*reward(prompts, responses)) for reward in self.rewards.values()]
        return [dict(zip(self.rewards, scores, strict=True)) for scores in zip(*columns, strict=True)]

    def total(self, parts: dict[str, float]) -> float:
        return sum(self.weights[name] * score for name, score in parts.items())
