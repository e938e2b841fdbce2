"""Prompt records in, replies out as text: the `sample` command, and what evaluation and labelling build on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tercet.data.loading import Tally, load
from tercet.data.records import Prompt
from tercet.data.store import Store
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.networks import Policy
from tercet.engine.renderer import Renderer
from tercet.engine.rewards import Reward, load_reward
from tercet.engine.sampler import Request, Sampler
from tercet.messages import progress
from tercet.settings import DataSettings, SampleSettings

SCORED_AT_ONCE = 8  # prompts


@dataclass
class RenderedPrompt:
    record: Prompt
    ids: list[int]

    def request(self, renderer: Renderer, max_new_tokens: int, temperature: float, seed: str) -> Request:
        may_run_on = renderer.is_base and not self.record.raw
        until = (lambda tokens: renderer.own_turn(tokens)[1]) if may_run_on else None
        return Request(self.ids, max_new_tokens, temperature, seed, until=until)


@dataclass
class Reply:
    text: str
    tokens: int
    stopped: bool

    @classmethod
    def of(cls, request: Request, renderer: Renderer, raw: bool = False) -> "Reply":
        text, was_cut = (renderer.decode(request.tokens, raw), False) if raw else renderer.own_turn(request.tokens)
        return cls(text, len(request.tokens), request.stopped or was_cut)


Answered = tuple[Prompt, list[Reply]]


def prepare_prompt(record: Prompt, renderer: Renderer, max_new_tokens: int) -> RenderedPrompt:
    ids = renderer.ids_of(record)
    renderer.check_fits(len(ids), reserved=max_new_tokens)
    return RenderedPrompt(record, ids)


def load_prompts(
    settings: DataSettings, renderer: Renderer, max_new_tokens: int
) -> tuple[Store[RenderedPrompt], Tally]:
    return load(settings, "prompts", lambda record: prepare_prompt(record, renderer, max_new_tokens))


def merit(is_finished: bool, score: float) -> tuple[bool, float]:
    """For best-of-n. A finished reply beats any that is not, which rewards seldom notice."""
    return is_finished, score


def _best(chunk: Sequence[Answered], reward: Reward, count: int) -> Iterator[Answered]:
    """The best of each `count` replies."""
    scores = reward([prompt for prompt, _ in chunk], [[reply.text for reply in replies] for _, replies in chunk])
    for (prompt, replies), row in zip(chunk, scores, strict=True):
        merits = [merit(reply.stopped, score) for reply, score in zip(replies, row, strict=True)]
        sets = (range(start, start + count) for start in range(0, len(replies), count))
        yield prompt, [replies[max(indices, key=merits.__getitem__)] for indices in sets]


def draw_replies(
    policy: Policy,
    prompts: Store[RenderedPrompt] | list[RenderedPrompt],
    settings: SampleSettings,
    reward: Reward | None,
    label: str,
) -> Iterator[Answered]:
    renderer, samples = policy.renderer, range(settings.samples_per_prompt * settings.best_of)
    finished = Sampler(policy).complete(
        prompt.request(renderer, settings.max_new_tokens, settings.temperature, f"{settings.seed} {row} {sample}")
        for row, prompt in enumerate(prompts)
        for sample in samples
    )
    drawn = ((one.record, [Reply.of(next(finished), renderer, one.record.raw) for _ in samples]) for one in prompts)
    with progress(label, len(prompts), "prompt") as bar:
        while chunk := list(islice(drawn, SCORED_AT_ONCE if settings.best_of > 1 else 1)):
            yield from _best(chunk, reward, settings.best_of) if reward and settings.best_of > 1 else chunk
            bar.update(len(chunk))


def sample_replies(
    settings: SampleSettings, label: str = "sampling", prompts: Store[RenderedPrompt] | None = None
) -> Iterator[Answered]:
    renderer = load_renderer(settings.model, settings.max_length)
    prompts = prompts or load_prompts(settings, renderer, settings.max_new_tokens)[0]
    reward = load_reward(settings.reward, settings.precision) if settings.reward else None
    yield from draw_replies(load_policy(settings.model, renderer, settings.precision), prompts, settings, reward, label)


def sample(settings: SampleSettings) -> Iterator[dict[str, Any]]:
    """A row for each prompt, with its `responses` and whether each `stopped`."""
    for prompt, replies in sample_replies(settings):
        yield {
            "prompt": prompt.prompt,
            "responses": [reply.text for reply in replies],
            "stopped": [reply.stopped for reply in replies],
        }
