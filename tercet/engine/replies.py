"""Prompt records in, replies out as text: the `sample` command, and what evaluation and labelling build on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain
from typing import Any

from tercet.data.loading import Tally, load
from tercet.data.records import Prompt
from tercet.data.store import Store
from tercet.engine import memory, processes
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.networks import Policy
from tercet.engine.renderer import Renderer
from tercet.engine.rewards import Reward, load_reward
from tercet.engine.sampler import Request, Sampler
from tercet.messages import progress
from tercet.settings import DataSettings, SampleSettings

SCORED_AT_ONCE = 8  # prompts
SHARED_AT_ONCE = 1024  # prompts for each process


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


Prompts = Store[RenderedPrompt] | list[RenderedPrompt]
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


def _drawn(
    policy: Policy, prompts: Prompts, rows: Sequence[int], settings: SampleSettings, reward: Reward | None
) -> Iterator[Answered]:
    renderer, samples = policy.renderer, range(settings.samples_per_prompt * settings.best_of)
    finished = Sampler(policy).complete(
        prompt.request(renderer, settings.max_new_tokens, settings.temperature, f"{settings.seed} {row} {sample}")
        for row, prompt in ((row, prompts[row]) for row in rows)
        for sample in samples
    )
    records = (prompts[row].record for row in rows)
    drawn = ((record, [Reply.of(next(finished), renderer, record.raw) for _ in samples]) for record in records)
    for chunk in batched(drawn, SCORED_AT_ONCE if settings.best_of > 1 else 1):
        yield from _best(chunk, reward, settings.best_of) if reward and settings.best_of > 1 else chunk


def draw_replies(
    policy: Policy, prompts: Prompts, settings: SampleSettings, reward: Reward | None, label: str
) -> Iterator[Answered]:
    """Several processes share the work, and each receives all the replies."""

    def of(rows: Sequence[int]) -> Iterator[Answered]:
        return _drawn(policy, prompts, rows, settings, reward)

    def shared(rows: Sequence[int]) -> Iterator[Answered]:
        return chain(*processes.on_each(lambda: list(of(processes.share(rows)))))

    rows, size = range(len(prompts)), SHARED_AT_ONCE * processes.count()
    parts = [of(rows)] if processes.count() == 1 else (shared(rows[start : start + size]) for start in rows[::size])
    yield from progress(label, len(prompts), "prompt", chain.from_iterable(parts))


def sample_replies(
    settings: SampleSettings, label: str = "sampling", prompts: Store[RenderedPrompt] | None = None
) -> Iterator[Answered]:
    renderer = load_renderer(settings.model, settings.max_length)
    prompts = prompts or load_prompts(settings, renderer, settings.max_new_tokens)[0]
    by_layer = memory.samples_by_layer(settings, [settings.model], [settings.reward])
    reward = load_reward(settings.reward, settings.precision, by_layer=by_layer) if settings.reward else None
    policy = load_policy(settings.model, renderer, settings.precision, by_layer=by_layer)
    yield from draw_replies(policy, prompts, settings, reward, label)


def sample(settings: SampleSettings) -> Iterator[dict[str, Any]]:
    """A row for each prompt, with its `responses` and whether each `stopped`."""
    for prompt, replies in sample_replies(settings):
        yield {
            "prompt": prompt.prompt,
            "responses": [reply.text for reply in replies],
            "stopped": [reply.stopped for reply in replies],
        }
