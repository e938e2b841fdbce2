"""Judges say which of two replies is better: a reward by its scores, or an instruct model by a rubric."""

import json
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import numpy as np

from tercet.data.checks import holds_answer
from tercet.data.records import Prompt, user
from tercet.engine.configs import is_writer
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.networks import Policy
from tercet.engine.packing import Group
from tercet.engine.rewards import Reward
from tercet.engine.user_code import is_function
from tercet.messages import UserError, explain
from tercet.settings import EvaluateSettings

Pair = tuple[Prompt, str, str]
# For each pair, how far the judge leans to the second reply: only the sign counts. None if it gave no verdict.
Judge = Callable[[list[Pair]], list[float | None]]
Ask = Callable[[list[str]], list[float | None]]  # for each question, how far the answer leans to B

REQUESTS_AT_ONCE = 4
TIMEOUT_SECONDS = 120
VERDICT = re.compile(r"\W*(?:(?:[Aa]nswer|[Rr]eply)\W+)*([AB])(?:\s*$|[^\w ]| is\b)")


def _by_scores(reward: Reward, pairs: list[Pair]) -> list[float | None]:
    scores = reward([prompt for prompt, *_ in pairs], [[first, second] for _, first, second in pairs])
    return [second - first for first, second in scores]


def _checks_passed(prompts: list[Prompt], responses: list[list[str]]) -> list[list[float]]:
    """A point for meeting a prompt's checks, and one for a right answer."""
    if not all(prompt.checks or prompt.answers for prompt in prompts):
        raise UserError("--judge checks needs prompts with checks or answers")
    return [
        [all(check.passes(text) for check in prompt.checks) + holds_answer(text, prompt.answers) for text in texts]
        for prompt, texts in zip(prompts, responses, strict=True)
    ]


def question(rubric: str, prompt: Prompt, first: str, second: str) -> str:
    """The texts are quoted, so that a reply cannot pose as a part of the question."""
    asked, first, second = (json.dumps(text, ensure_ascii=False) for text in (prompt.prompt, first, second))
    return f"Request: {asked}\n\nReply A: {first}\n\nReply B: {second}\n\n{rubric}\nAnswer with one letter, A or B."


def _in_both_orders(ask: Ask, rubric: str, pairs: list[Pair]) -> list[float | None]:
    """A liking for one position cancels out."""
    forward = ask([question(rubric, prompt, first, second) for prompt, first, second in pairs])
    backward = ask([question(rubric, prompt, second, first) for prompt, first, second in pairs])
    return [None if one is None or other is None else one - other for one, other in zip(forward, backward, strict=True)]


def _ask_model(policy: Policy, questions: list[str]) -> list[float | None]:
    """By the two answers' log-probabilities, so that even a small model always gives a verdict."""
    leans: list[float | None] = []
    for text in questions:
        exchange = policy.renderer.exchange([user(text)], ["A", "B"])
        a, b = exchange.replies
        end = 1 + next(index for index, (one, other) in enumerate(zip(a, b, strict=False)) if one != other)
        group = Group(exchange.prompt, [a[:end], b[:end]])
        if group.longest > policy.renderer.context:
            leans.append(None)
        else:
            log_probs = policy.infer([group]).log_probs
            leans.append(float(log_probs[-1] - log_probs[end - 1]))
    return leans


def _ask_server(address: str, model: str, questions: list[str]) -> list[float | None]:
    # Its own variable: a key for one provider must not go to whatever address is given.
    headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("TERCET_JUDGE_KEY")) else {}

    def ask(text: str) -> float | None:
        body = {"model": model, "messages": [user(text)], "temperature": 0, "max_tokens": 8}
        response = client.post(f"{address.rstrip('/')}/chat/completions", json=body).raise_for_status()
        verdict = VERDICT.match(response.json()["choices"][0]["message"]["content"] or "")
        return {"A": -1.0, "B": 1.0}[verdict[1]] if verdict else None

    with httpx.Client(headers=headers, timeout=TIMEOUT_SECONDS) as client, ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        try:
            return list(pool.map(ask, questions))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UserError(f"the judge failed: {explain(error)}") from None
        except (ValueError, LookupError, TypeError):
            raise UserError("the judge's answer is not an OpenAI-style chat completion") from None


def _is_checks(name: str) -> bool:
    return name == "checks" and not Path(name).exists()


def _is_address(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def model_of(name: str | None) -> str | None:
    """What a judge loads here, if anything."""
    return None if not name or _is_checks(name) or _is_address(name) else name


def load_judge(
    name: str, settings: EvaluateSettings, reward_of: Callable[[str], Reward], by_layer: bool = False
) -> Judge:
    if _is_checks(name):
        return partial(_by_scores, _checks_passed)
    ask: Ask
    if _is_address(name):
        if not settings.judge_model:
            raise UserError("a judge at an address needs --judge-model, the name of a model that it serves")
        ask = partial(_ask_server, name, settings.judge_model)
        ask([question(settings.rubric, Prompt(prompt="Hello"), "Hello!", "No.")])  # fails before any sampling
    elif not is_function(name) and is_writer(name):
        renderer = load_renderer(name)
        if renderer.is_base:
            raise UserError(f"the judge {name} has no chat template; give an instruct model or a reward")
        ask = partial(_ask_model, load_policy(name, renderer, settings.precision, by_layer=by_layer))
    else:
        return partial(_by_scores, reward_of(name))
    return partial(_in_both_orders, ask, settings.rubric)


def wins(judge: Judge, pairs: list[Pair]) -> list[float | None]:
    """1 where the second reply wins, 0 where it loses, and a half for a tie. Equal replies are not judged."""
    differing = [pair for pair in pairs if pair[1] != pair[2]]
    verdicts = iter(judge(differing) if differing else [])
    leans = [0.0 if first == second else next(verdicts) for _, first, second in pairs]
    return [None if lean is None else (1 + float(np.sign(lean))) / 2 for lean in leans]
