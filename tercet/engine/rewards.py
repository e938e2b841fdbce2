"""The reward: a reward model or the user's function. Both read text, so tokenizers need not match."""

import importlib.util
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tercet.data.records import Prompt
from tercet.engine.models import load_renderer, load_scorer
from tercet.engine.packing import Group
from tercet.messages import UserError
from tercet.settings import Precision

# For each prompt, its responses; the result has the same shape.
Reward = Callable[[list[Prompt], list[list[str]]], list[list[float]]]


def _keep_ends(group: Group, context: int) -> Group:
    """Shorten an exchange that overflows the reward model: the oldest part of the prompt goes first."""
    replies = [reply[1 - context :] for reply in group.replies]
    return Group(group.prompt[max(map(len, replies)) - context :], replies)


def _model_reward(name: str, precision: Precision) -> Reward:
    renderer = load_renderer(name)
    scorer = load_scorer(name, renderer, precision)

    def reward(prompts: list[Prompt], responses: list[list[str]]) -> list[list[float]]:
        groups = map(renderer.exchange, [prompt.conversation() for prompt in prompts], responses)
        return scorer.infer([_keep_ends(group, renderer.context) for group in groups])

    return reward


def _import_function(path: Path, name: str) -> Any:
    spec = importlib.util.spec_from_file_location(f"tercet_reward_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"no such file: {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # so that it can import its neighbours, as a script can
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"{path} failed to load: {error!r}") from error
    if not callable(getattr(module, name, None)):
        raise UserError(f"{path} has no function {name!r}; write the reward as file.py:name")
    return getattr(module, name)


def _function_reward(path: Path, name: str) -> Reward:
    function = _import_function(path, name)

    def reward(prompts: list[Prompt], responses: list[list[str]]) -> list[list[float]]:
        repeated = [prompt.prompt for prompt, texts in zip(prompts, responses, strict=True) for _ in texts]
        try:
            scores = [float(score) for score in function(repeated, [text for row in responses for text in row])]
        except Exception as error:
            raise UserError(f"the reward {name} failed: {error!r}") from error
        if len(scores) != len(repeated):
            raise UserError(f"the reward {name} gave {len(scores)} scores for {len(repeated)} responses")
        if not all(map(math.isfinite, scores)):
            raise UserError(f"the reward {name} gave a score that is not finite")
        each = iter(scores)
        return [[next(each) for _ in texts] for texts in responses]

    return reward


def is_function(name: str) -> re.Match[str] | None:
    return re.fullmatch(r"(.+\.py)(?::(.*))?", name)


def load_reward(name: str, precision: Precision) -> Reward:
    if function := is_function(name):
        return _function_reward(Path(function[1]), function[2] or "")
    return _model_reward(name, precision)
