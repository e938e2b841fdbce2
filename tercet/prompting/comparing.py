"""Run models, shot counts and patterns on the same items."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

from tercet.data.records import Prompt, TaskItem, Unusable
from tercet.engine import hardware
from tercet.engine.choices import model_choices
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.networks import Policy
from tercet.engine.renderer import Renderer
from tercet.engine.rewards import Reward, load_reward
from tercet.engine.sampler import Request, Sampler
from tercet.files import write_jsonl
from tercet.messages import UserError, progress, say
from tercet.prompting import results
from tercet.prompting.drafts import Budget, Draft
from tercet.prompting.examples import choose_examples
from tercet.prompting.measures import exact_match, token_f1
from tercet.prompting.patterns import make_pattern
from tercet.prompting.tasks import Task, load_task
from tercet.prompting.templates import Template
from tercet.settings import CompareSettings, Selection

FREE_TOKENS = 128  # for a reply that has no answer to be measured by, and for a pattern's working
CUE_TOKENS = 16
SCORED_AT_ONCE = 32


@dataclass
class Trial:
    """One strategy, on every item."""

    strategy: dict[str, Any]
    drafts: list[Draft]


class Experiment:
    """Making one builds and checks every prompt, so that a mistake shows before any model runs."""

    def __init__(self, task: Task, renderers: dict[str, Renderer], settings: CompareSettings, reward: Reward | None):
        self.task, self.settings, self.reward = task, settings, reward
        self.measure = settings.measure or ("reward" if settings.reward else task.measure)
        self.items = task.items[: settings.limit]
        self._check_items()
        # Items are dealt to the draws at random, so that the file's order cannot pass for a draw's luck.
        draws = settings.draws or max(10, len(self.items) // 20)
        self.draws = [index % draws for index in range(len(self.items))]
        Random(settings.seed).shuffle(self.draws)
        selections: list[tuple[int, Selection | None]] = [
            (shots, selection if shots else None) for selection in settings.examples for shots in settings.shots
        ]
        examples = {pair: self._examples(*pair) for pair in dict.fromkeys(selections)}
        self.trials = [
            Trial(
                {"model": model, "shots": shots, "examples": selection, "pattern": pattern},
                self._drafts(model, renderers[model], pattern, examples[shots, selection]),
            )
            for model, pattern, (shots, selection) in product(renderers, dict.fromkeys(settings.patterns), examples)
        ]
        self.total = len(self.trials) * len(self.items)
        self.outcomes: list[results.Outcome] = []

    def run(self, policy_of: Callable[[str], Policy]) -> Iterator[int]:
        """Fill `outcomes`. Yields after each pass through a model, with the number of replies that it finished."""
        for trial in self.trials:
            sampler, started = Sampler(policy_of(trial.strategy["model"])), time.perf_counter()
            # In order of their prompts, so that those with the same examples are computed together.
            running = {draft.request: draft for draft in sorted(trial.drafts, key=lambda draft: draft.prompt)}
            for request in running:
                sampler.add(request)
            while extended := sampler.step():
                ended = [running.pop(request) for request in extended if request.done]
                going_on = [draft for draft in ended if draft.proceed()]
                for draft in going_on:
                    running[draft.request] = draft
                    sampler.add(draft.request)
                yield len(ended) - len(going_on)
            seconds = time.perf_counter() - started
            del sampler  # or its model would stay in memory while the next one loads
            answers = [draft.answer() for draft in trial.drafts]
            scores = self._match(answers)
            if self.measure == "reward":
                scores["reward"] = []
                for start in range(0, len(answers), SCORED_AT_ONCE):
                    scores["reward"] += self._reward(answers, slice(start, start + SCORED_AT_ONCE))
                    yield 0
            lengths = [len(draft.prompt) for draft in trial.drafts]
            self.outcomes.append(results.Outcome(trial.strategy, scores, lengths, seconds))

    def rows(self) -> list[dict[str, Any]]:
        return results.summarise(self.outcomes, self.measure, self.draws)

    def replies(self, index: int) -> Iterator[dict[str, Any]]:
        """What one strategy was sent for each item, what it said, and how that scored."""
        trial, outcome = self.trials[index], self.outcomes[index]
        for place, (item, draft) in enumerate(zip(self.items, trial.drafts, strict=True)):
            yield trial.strategy | {
                "input": item.input,
                "outputs": item.outputs,
                "prompt": draft.renderer.tokenizer.decode(draft.prompt),
                "response": draft.text(),
                "answer": draft.answer(),
                **{name: scores[place] for name, scores in outcome.scores.items()},
            }

    def _check_items(self) -> None:
        unanswered = [item.input for item in self.items if not item.outputs]
        if self.measure != "reward" and unanswered:
            raise UserError(
                f"{len(unanswered)} items have no accepted answer, such as {unanswered[0]!r:.60}; "
                "add their outputs, or judge by --reward"
            )
        if self.measure == "reward" and self.reward is None:
            raise UserError("the reward measure needs --reward")
        if self.measure == "reward" and len(self.items) < 2:
            raise UserError("a reward's interval needs at least two items")

    def _examples(self, shots: int, selection: Selection | None) -> list[list[TaskItem]]:
        seeds = [f"{self.settings.seed} {draw}" for draw in self.draws]
        inputs = [item.input for item in self.items]
        return choose_examples(self.task, inputs, shots, selection or "fixed", seeds, self.settings.embedder)

    def _budget(self, renderer: Renderer) -> Budget:
        answers = {answer for item in self.items for answer in item.outputs}
        longest = max((len(renderer.text_ids(answer)) for answer in answers), default=0)
        tokens = {"accuracy": longest + 8, "f1": 2 * longest + 8, "reward": FREE_TOKENS}[self.measure]
        one_line = self.measure == "accuracy" and not self.task.has_long_answers
        return Budget(self.settings.max_new_tokens or tokens, one_line=one_line)

    def _drafts(self, model: str, renderer: Renderer, name: str, examples: list[list[TaskItem]]) -> list[Draft]:
        settings = self.settings
        pattern = make_pattern(name, settings.persona, settings.context, settings.style)
        budget = replace(self._budget(renderer), working=FREE_TOKENS if pattern.cue else 0)
        room = renderer.context - budget.answer - (budget.working + CUE_TOKENS if pattern.cue else 0)
        drafts = []
        for index, (item, shown) in enumerate(zip(self.items, examples, strict=True)):
            template = Template(self.task, shown, pattern)
            try:
                ids = template.render(item.input, renderer)
            except Unusable as reason:
                raise UserError(f"{model} cannot take the item {item.input!r:.60}: {reason}") from None
            if len(ids) > room:  # with examples left out, the row would claim more shots than it had
                raise UserError(
                    f"with {len(shown)} shots, the item {item.input!r:.60} takes {len(ids)} tokens, and {model} has "
                    f"room for {max(0, room)} beside the reply; use fewer shots or a lower --max-new-tokens"
                )
            request = Request(ids, budget.answer, settings.temperature, f"{settings.seed} {index}")
            drafts.append(Draft(template, item.input, renderer, request, budget))
        return drafts

    def _match(self, answers: list[str]) -> dict[str, list[float]]:
        accepted = [item.outputs for item in self.items]
        scores = {"accuracy": list(map(exact_match, answers, accepted))} if all(accepted) else {}
        return scores | ({"f1": list(map(token_f1, answers, accepted))} if self.measure == "f1" else {})

    def _reward(self, answers: list[str], part: slice) -> list[float]:
        """Every strategy's answer is scored after the same zero-shot prompt, so that scores compare."""
        assert self.reward
        prompts = [Prompt(prompt=Template(self.task).messages(item.input)[0]["content"]) for item in self.items[part]]
        return [score for [score] in self.reward(prompts, [[answer] for answer in answers[part]])]


def _check_outputs(settings: CompareSettings) -> None:
    if settings.plot and Path(settings.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot {settings.plot} should end in .png, .svg or .pdf")
    for path in map(Path, filter(None, (settings.plot, settings.replies))):
        if path.resolve() == Path(settings.task).resolve():
            raise UserError(f"{path} is the task's own file; write the results to another")
        if path.is_dir():
            raise UserError(f"{path} is a folder; name a file")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UserError(f"cannot write {path}")


def compare(settings: CompareSettings) -> list[dict[str, Any]]:
    """A row for each strategy. Also writes `settings.plot` and `settings.replies`."""
    _check_outputs(settings)
    task, models = load_task(settings.task, settings.instruction), model_choices(settings.model)
    if not task.instruction and not task.is_chat:
        say("the task has no description, so zero-shot is the bare input; --instruction gives it one")
    renderers = {label: load_renderer(location, may_encode=True) for label, location in models.items()}
    reward = load_reward(settings.reward, settings.precision) if settings.reward else None
    experiment = Experiment(task, renderers, settings, reward)

    @lru_cache(maxsize=1)
    def policy_of(label: str) -> Policy:
        policy_of.cache_clear()
        hardware.release_memory()
        return load_policy(models[label], renderers[label], settings.precision)

    with progress("comparing", experiment.total, "reply") as bar:
        for finished in experiment.run(policy_of):
            bar.update(finished)
    rows = experiment.rows()
    if settings.replies:
        write_jsonl(Path(settings.replies), (row for index in range(len(rows)) for row in experiment.replies(index)))
    if settings.plot:
        results.plot(rows).savefig(settings.plot)
    return rows
