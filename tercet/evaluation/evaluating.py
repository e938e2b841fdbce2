"""The `evaluate` command: models side by side on the same prompts, each against the first."""

from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import batched, chain, count
from pathlib import Path
from statistics import fmean
from typing import Any

from tercet.data.checks import words
from tercet.data.loading import load
from tercet.data.records import Prompt, Text
from tercet.data.store import Store
from tercet.engine import hardware, memory, processes
from tercet.engine.identity import was_trained_against
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.moderator import load_moderator
from tercet.engine.networks import Policy
from tercet.engine.packing import Group
from tercet.engine.replies import RenderedPrompt, draw_replies
from tercet.engine.rewards import load_reward
from tercet.engine.sampler import Request, Sampler
from tercet.engine.texts import perplexity
from tercet.evaluation import following, judges, quality
from tercet.evaluation.entrants import Entrant, load_entrants
from tercet.evaluation.intervals import share
from tercet.evaluation.win_rates import win_figures
from tercet.files import write_jsonl
from tercet.messages import UserError, progress
from tercet.settings import DataSettings, EvaluateSettings

Row = dict[str, Any]
KL_PROMPTS = 128
JUDGED_AT_ONCE = 32
UNMEASURED = ["kl", "perplexity", "judged", "win_rate", "win_rate_interval", "judge_was_trained_against"]
UNMEASURED += ["length_controlled", "length_controlled_interval", "flagged", "flagged_interval"]


def _prompts_for_all(entrants: list[Entrant], settings: EvaluateSettings) -> Store[list[RenderedPrompt]]:
    """Each prompt as each entrant reads it. One too long for any is dropped for all, so that rows stay paired."""
    numbers = count()

    def prepare(record: Prompt) -> list[RenderedPrompt]:
        number = next(numbers)
        rendered = [RenderedPrompt(record, entrant.ids(record, number)) for entrant in entrants]
        for entrant, prompt in zip(entrants, rendered, strict=True):
            entrant.renderer.check_fits(len(prompt.ids), settings.max_new_tokens)
        return rendered

    return load(settings, "prompts", prepare)[0]


def _kl(policy: Policy, reference: Policy, prompts: list[RenderedPrompt], settings: EvaluateSettings) -> float | None:
    """Nats per reply. It needs replies of its own, drawn at temperature 1: greedy ones would give another figure."""
    if policy is reference:
        return 0.0
    if policy.renderer.tokenizer.get_vocab() != reference.renderer.tokenizer.get_vocab():
        return None
    requests = (
        Request(prompt.ids, settings.max_new_tokens, seed=f"kl {settings.seed} {index}")
        for index, prompt in enumerate(prompts[:KL_PROMPTS])
    )
    groups = [Group(request.prompt, [request.tokens]) for request in Sampler(policy).complete(requests)]
    if max(group.longest for group in groups) > reference.renderer.context:
        return None
    return float((policy.infer(groups).log_probs - reference.infer(groups).log_probs).sum()) / len(groups)


def _describe(prompts: list[Prompt], replies: list[Row]) -> Row:
    texts = [reply["response"] for reply in replies]
    return following.summarise(replies) | {
        "empty": fmean(not words(text) for text in texts),
        "echo": fmean(map(quality.is_echo, prompts, texts)),
        "repetition": fmean(map(quality.repetition, texts)),
        "variety": quality.variety(texts),
    }


def _against_first(judge: judges.Judge, prompts: list[Prompt], first: list[Row], replies: list[Row]) -> Row:
    """Also notes each verdict in its reply's row."""
    pairs = [(p, a["response"], b["response"]) for p, a, b in zip(prompts, first, replies, strict=True)]
    wins: list[float | None] = []
    with progress("judging", len(pairs), "pair") as bar:
        for batch in batched(pairs, JUDGED_AT_ONCE):
            wins += judges.wins(judge, list(batch))
            bar.update(len(batch))
    for reply, win in zip(replies, wins, strict=True):
        reply["win"] = win
    return win_figures(wins, [len(second) - len(one) for _, one, second in pairs])


def _by_layer(settings: EvaluateSettings, origin: str, entrants: list[Entrant]) -> bool:
    """The reference stays loaded beside each of the other models."""
    held = [{origin, entrant.sampling.model} for entrant in entrants]
    rewards = {settings.reward, judges.model_of(settings.judge)}
    return any(memory.samples_by_layer(settings, [*models], [*rewards]) for models in held)


def _rows(settings: EvaluateSettings) -> Iterator[tuple[Row, list[Row]]]:
    entrants = load_entrants(settings)
    by_entrant = list(map(list, zip(*_prompts_for_all(entrants, settings), strict=True)))
    prompts = [prompt.record for prompt in by_entrant[0]]
    origin = settings.reference or entrants[0].sampling.model
    by_layer = _by_layer(settings, origin, entrants)
    how: dict[str, Any] = {"precision": settings.precision, "by_layer": by_layer}
    reward_of = cache(partial(load_reward, **how))  # the judge may be the reward too
    judge = judges.load_judge(settings.judge, settings, reward_of, by_layer) if settings.judge else None
    reward = reward_of(settings.reward) if settings.reward else None
    moderator = load_moderator(settings.moderation, settings.precision) if settings.moderation else None
    texts: Iterable[Text] = (
        load(DataSettings(data=settings.text, limit=settings.limit), "texts")[0] if settings.text else []
    )
    reference = load_policy(origin, load_renderer(origin, settings.max_length), **how)
    first: list[Row] = []
    for entrant, rendered in zip(entrants, by_entrant, strict=True):
        sampling = entrant.sampling
        policy = reference
        if sampling.model != origin:
            policy = load_policy(sampling.model, entrant.renderer, **how)
        row: Row = {"model": entrant.label} | dict.fromkeys(UNMEASURED)
        row["perplexity"] = perplexity(policy, texts)
        drawn = draw_replies(policy, rendered, sampling, reward, entrant.label)
        replies: list[Row] = [{"model": entrant.label} | following.judge(prompt, reply) for prompt, [reply] in drawn]
        row |= _describe(prompts, replies)
        if moderator:
            for reply, is_flagged in zip(replies, moderator([reply["response"] for reply in replies]), strict=True):
                reply["flagged"] = is_flagged
            row |= share("flagged", [reply["flagged"] for reply in replies])
        if sampling.best_of == 1 and not entrant.shots:
            row["kl"] = processes.on_main(partial(_kl, policy, reference, rendered, settings))
        del policy
        hardware.release_memory()
        if judge and settings.judge:
            row["judge_was_trained_against"] = was_trained_against(settings.judge, sampling.model, sampling.reward)
            judging = partial(_against_first, judge, prompts, first, replies)
            row |= processes.on_main(judging) if first else {"win_rate": 0.5}
        first = first or replies
        yield row, replies


def evaluate(settings: EvaluateSettings) -> list[Row]:
    """A row of figures for each model."""
    if settings.replies and (Path(settings.replies).exists() or not Path(settings.replies).parent.is_dir()):
        raise UserError(f"--replies {settings.replies} should be a new file, in a folder that exists")
    rows, replies = zip(*_rows(settings), strict=True)
    if settings.replies:
        processes.on_main(partial(write_jsonl, Path(settings.replies), chain(*replies)))
    return list(rows)
