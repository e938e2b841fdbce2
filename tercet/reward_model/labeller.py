"""A script in the place of InstructGPT's labellers: it ranks a model's own samples by each prompt's checks."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from random import Random

from tercet.data.checks import Check, words
from tercet.data.records import Comparison, Prompt
from tercet.data.store import Store
from tercet.engine.models import load_renderer
from tercet.engine.renderer import Renderer
from tercet.engine.replies import RenderedPrompt, Reply, load_prompts, sample_replies
from tercet.evaluation.following import judge
from tercet.evaluation.quality import is_echo
from tercet.messages import UserError
from tercet.settings import RankingSettings

STYLES = (Check("lowercase"), Check("uppercase"), Check("quotes"))
WORST = 6
FAULT_SHARE = 0.4  # of the rankings, that also get a constructed fault


def require_checks(prompts: Iterable[Prompt]) -> None:
    if not any(prompt.checks or prompt.answers for prompt in prompts):
        raise UserError("the scripted labeller needs prompts with checks or answers, and these have none")


def rank(prompt: Prompt, reply: Reply) -> int:
    """0 is best. A broken constraint and a wrong answer cost two ranks each; a non-reply comes last."""
    if not reply.stopped or not words(reply.text) or is_echo(prompt, reply.text):
        return WORST
    judged = judge(prompt, reply)
    # A style that nobody asked for costs one, or PPO learns to write everything in lowercase, just in case.
    unasked = any(style.passes(reply.text) for style in STYLES if style not in prompt.checks)
    return 2 * (judged["followed"] is False) + 2 * (judged["correct"] is False) + unasked


def _fault(prompt: Prompt, other: Prompt | None, random: Random) -> str:
    """A way to meet a constraint without answering: sampling seldom shows one, but PPO would find it."""
    if other and other.candidates and random.random() < 0.8:
        return other.candidates[0]  # the right form on the wrong subject
    return random.choice(["", prompt.conversation()[-1]["content"]])


def prompts_to_rank(settings: RankingSettings, renderer: Renderer) -> Store[RenderedPrompt]:
    """Each round takes the next `limit` prompts, and starts over when they run out."""
    size = settings.limit
    prompts, _ = load_prompts(
        replace(settings, limit=size and size * settings.round), renderer, settings.max_new_tokens
    )
    return prompts.window(size * (settings.round - 1), size) if size else prompts


def label(settings: RankingSettings) -> Iterator[Comparison]:
    """A ranking for each prompt whose replies are not all tied."""
    random = Random(settings.seed)
    previous: dict[object, Prompt] = {}  # by checks
    prompts = prompts_to_rank(settings, load_renderer(settings.model, settings.max_length))
    for prompt, replies in sample_replies(settings, "ranking samples", prompts):
        ranked = {reply.text: rank(prompt, reply) for reply in replies}
        ranked |= {text: rank(prompt, Reply(text, 0, stopped=True)) for text in prompt.candidates}
        if random.random() < FAULT_SHARE:
            ranked.setdefault(_fault(prompt, previous.get(tuple(prompt.checks)), random), WORST)
        previous[tuple(prompt.checks)] = prompt
        if len(set(ranked.values())) > 1:
            yield Comparison(
                prompt=prompt.prompt,
                responses=list(ranked),
                ranks=list(ranked.values()),
                split_group=prompt.split_group,
            )
