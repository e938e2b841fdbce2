"""The `evaluate` command: models side by side on the same prompts, each against the first."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from tercet.data.checks import words
from tercet.data.loading import load
from tercet.data.records import Prompt
from tercet.data.store import Store
from tercet.engine import hardware
from tercet.engine.choices import model_choices
from tercet.engine.folders import was_trained_against, write_jsonl
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.networks import Policy
from tercet.engine.packing import Group
from tercet.engine.renderer import Renderer
from tercet.engine.replies import RenderedPrompt, draw_replies
from tercet.engine.rewards import Reward, load_reward
from tercet.engine.sampler import Request, Sampler
from tercet.engine.texts import load_texts, perplexity
from tercet.evaluation import following, judges, quality
from tercet.evaluation.win_rates import win_figures
from tercet.messages import UserError, progress
from tercet.settings import EvaluateSettings, SampleSettings

Row = dict[str, Any]
KL_PROMPTS = 128
JUDGED_AT_ONCE = 32
UNMEASURED = ["kl", "perplexity", "judged", "win_rate", "win_rate_interval", "judge_was_trained_against"]
UNMEASURED += ["length_controlled", "length_controlled_interval"]


@dataclass
class Entrant:
    label: str
    sampling: SampleSettings
    renderer: Renderer


def _entrants(settings: EvaluateSettings) -> list[Entrant]:
    entrants = []
    for name in settings.model:
        location, has_count, count = name.partition("?best_of=")
        if has_count and not (count.isdecimal() and int(count) > 0):
            raise UserError(f"{name}: best_of should be a count")
        best_of = int(count or settings.best_of)
        if best_of > 1 and not settings.reward:
            raise UserError("best-of-n needs --reward")
        for stage, model in reversed(model_choices([location]).items()):  # a run's in the order of training
            label = stage if stage == location or len(settings.model) == 1 else f"{location}: {stage}"
            sampling = SampleSettings(
                model=model,
                data=settings.data,
                max_new_tokens=settings.max_new_tokens,
                temperature=settings.temperature or float(best_of > 1),  # greedy samples would all be the same
                seed=settings.seed,
                best_of=best_of,
                reward=settings.reward if best_of > 1 else None,
            )
            label += f", best of {best_of}" if best_of > 1 else ""
            entrants.append(Entrant(label, sampling, load_renderer(model, settings.max_length)))
    return entrants


def _prompts_for_all(entrants: list[Entrant], settings: EvaluateSettings) -> Store[Prompt]:
    """A prompt too long for one model is dropped for all, so that rows stay paired."""

    def prepare(record: Prompt) -> Prompt:
        for entrant in entrants:
            entrant.renderer.check_fits(len(entrant.renderer.ids_of(record)), settings.max_new_tokens)
        return record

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
        for start in range(0, len(pairs), JUDGED_AT_ONCE):
            wins += judges.wins(judge, pairs[start : start + JUDGED_AT_ONCE])
            bar.update(len(wins) - start)
    for reply, win in zip(replies, wins, strict=True):
        reply["win"] = win
    return win_figures(wins, [len(second) - len(one) for _, one, second in pairs])


def _rows(settings: EvaluateSettings) -> Iterator[tuple[Row, list[Row]]]:
    entrants = _entrants(settings)
    prompts = list(_prompts_for_all(entrants, settings))
    judge = judges.load_judge(settings.judge, settings) if settings.judge else None
    reward: Reward | None = load_reward(settings.reward, settings.precision) if settings.reward else None
    origin = settings.reference or entrants[0].sampling.model
    reference = load_policy(origin, load_renderer(origin, settings.max_length), settings.precision)
    first: list[Row] = []
    for entrant in entrants:
        sampling = entrant.sampling
        policy = reference
        if sampling.model != origin:
            policy = load_policy(sampling.model, entrant.renderer, settings.precision)
        row: Row = {"model": entrant.label} | dict.fromkeys(UNMEASURED)
        if settings.text:
            row["perplexity"] = perplexity(policy, load_texts(settings.text, policy.renderer, settings.limit))
        rendered = [RenderedPrompt(prompt, policy.renderer.ids_of(prompt)) for prompt in prompts]
        drawn = draw_replies(policy, rendered, sampling, reward, entrant.label)
        replies = [{"model": entrant.label} | following.judge(prompt, reply) for prompt, [reply] in drawn]
        row |= _describe(prompts, replies)
        if sampling.best_of == 1:
            row["kl"] = _kl(policy, reference, rendered, settings)
        del policy
        hardware.release_memory()
        if judge and settings.judge:
            row["judge_was_trained_against"] = was_trained_against(settings.judge, sampling.model, sampling.reward)
            row |= _against_first(judge, prompts, first, replies) if first else {"win_rate": 0.5}
        first = first or replies
        yield row, replies


def evaluate(settings: EvaluateSettings) -> list[Row]:
    """A row of figures for each model."""
    if settings.replies and (Path(settings.replies).exists() or not Path(settings.replies).parent.is_dir()):
        raise UserError(f"--replies {settings.replies} should be a new file, in a folder that exists")
    rows, replies = zip(*_rows(settings), strict=True)
    if settings.replies:
        write_jsonl(Path(settings.replies), (reply for of_model in replies for reply in of_model))
    return list(rows)
