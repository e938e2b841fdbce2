"""Prompt records in, replies out as text: the `sample` command, and what evaluation and labelling build on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tercet.data.loading import Tally, load
from tercet.data.records import Prompt
from tercet.data.store import Store
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.networks import Policy
from tercet.engine.renderer import Renderer
from tercet.engine.sampler import Request, Sampler
from tercet.messages import progress
from tercet.settings import DataSettings, SampleSettings


@dataclass
class RenderedPrompt:
    record: Prompt
    ids: list[int]


@dataclass
class Reply:
    text: str
    tokens: int
    stopped: bool

    @classmethod
    def of(cls, request: Request, prompt: RenderedPrompt, renderer: Renderer) -> "Reply":
        return cls(renderer.decode(request.tokens, prompt.record.raw), len(request.tokens), request.stopped)


def load_prompts(
    settings: DataSettings, renderer: Renderer, max_new_tokens: int
) -> tuple[Store[RenderedPrompt], Tally]:
    def prepare(record: Prompt) -> RenderedPrompt:
        ids = renderer.ids_of(record)
        renderer.check_fits(len(ids), reserved=max_new_tokens)
        return RenderedPrompt(record, ids)

    return load(settings, "prompts", prepare)


def sample_replies(settings: SampleSettings, label: str = "sampling") -> Iterator[tuple[Prompt, list[Reply]]]:
    renderer = load_renderer(settings.model, settings.max_length)
    prompts, _ = load_prompts(settings, renderer, settings.max_new_tokens)
    policy: Policy = load_policy(settings.model, renderer, settings.precision)
    samples = range(settings.samples_per_prompt)
    finished = Sampler(policy).complete(
        Request(prompt.ids, settings.max_new_tokens, settings.temperature, f"{settings.seed} {row} {sample}")
        for row, prompt in enumerate(prompts)
        for sample in samples
    )
    with progress(label, len(prompts), "prompt") as bar:
        for prompt in prompts:
            yield prompt.record, [Reply.of(next(finished), prompt, renderer) for _ in samples]
            bar.update()


def sample(settings: SampleSettings) -> Iterator[dict[str, Any]]:
    """A row for each prompt, with its `responses` and whether each `stopped`."""
    for prompt, replies in sample_replies(settings):
        yield {
            "prompt": prompt.prompt,
            "responses": [reply.text for reply in replies],
            "stopped": [reply.stopped for reply in replies],
        }
