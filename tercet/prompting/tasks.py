"""A task: a description, items that serve as tests and as examples, and a measure.

The built-in items are model-written, but for the sea otter, from the GPT-3 paper.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tercet.data.loading import load
from tercet.data.records import TaskItem
from tercet.messages import UserError, quiet, say
from tercet.settings import DataSettings, Measure

BUILT_IN: dict[str, tuple[str, Measure]] = {
    "chat": ("", "f1"),
    "translation": ("Translate English to French:", "accuracy"),
    "sentiment": ("Say whether the review is positive or negative:", "accuracy"),
    "questions": ("Answer the question in a few words:", "accuracy"),
    "summarising": ("Summarise the passage in one sentence:", "f1"),
    "grammar": ("Correct the grammar of the sentence:", "accuracy"),
    "entities": ("List the people, places and organisations named in the sentence:", "f1"),
    "politeness": ("Say whether the message is polite or abusive:", "accuracy"),
}


@dataclass(frozen=True, eq=False)
class Task:
    instruction: str
    items: list[TaskItem]
    measure: Measure = "accuracy"
    is_chat: bool = False  # a conversation, in which earlier turns are sent too
    dropped: str = ""  # an account of the file's rows that could not be used, if there were any

    @cached_property
    def examples(self) -> list[TaskItem]:
        """The items that can be shown solved. Of inputs that differ only in case or spacing, the first."""
        distinct: dict[str, TaskItem] = {}
        for item in self.items:
            if item.outputs:
                distinct.setdefault(item.split_key(), item)
        return list(distinct.values())

    @cached_property
    def has_long_answers(self) -> bool:
        """Whether a line break can be part of an answer, and so cannot end it."""
        return any("\n" in answer for item in self.items for answer in item.outputs)

    def rows(self) -> list[dict[str, Any]]:
        """As a file holds it."""
        described = {"instruction": self.instruction, "measure": self.measure}
        return [{"input": item.input, "outputs": item.outputs} | described for item in self.items]


def merged(items: Iterable[TaskItem]) -> list[TaskItem]:
    """A repeated input is one item with all its answers: counted twice, it would narrow the intervals."""
    answers: dict[str, dict[str, None]] = {}
    for item in items:
        answers.setdefault(item.input, {}).update(dict.fromkeys(item.outputs))
    return [TaskItem(input=text, outputs=list(outputs)) for text, outputs in answers.items()]


def _stated(items: list[TaskItem], name: str, source: str) -> Any:
    values = {getattr(item, name) for item in items} - {None}
    if len(values) > 1:
        raise UserError(f"the items of {source} have {len(values)} different {name}s, and a task has one")
    return next(iter(values), None)


def load_task(name: str, instruction: str | None = None) -> Task:
    """A built-in task, or any data source of task items."""
    is_built_in = name in BUILT_IN and not Path(name).is_file()
    if not is_built_in and name.isidentifier() and not Path(name).exists() and name != "starter":
        raise UserError(f"no task or file is called {name}; the built-in tasks are {', '.join(BUILT_IN)}")
    source = str(Path(__file__).with_name("builtin") / f"{name}.jsonl") if is_built_in else name
    with quiet() if is_built_in else nullcontext():
        store, tally = load(DataSettings(data=[source]), "task items", lambda item: item)
    listed: list[TaskItem] = list(store)
    items = merged(listed)
    if len(items) < len(listed):
        say(f"merged repeated inputs, which leaves {len(items)} items")
    if is_built_in:
        task = Task(BUILT_IN[name][0], items, BUILT_IN[name][1], is_chat=name == "chat")
    else:
        stated, measure = (_stated(listed, field, name) for field in ("instruction", "measure"))
        task = Task(stated or "", items, measure or "accuracy", dropped=str(tally) if tally.dropped else "")
    return task if instruction is None else replace(task, instruction=instruction.strip())
