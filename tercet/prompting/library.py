"""The tasks on offer: the built-in ones, those that the command named, and those that people typed and saved."""

import json
import re
from pathlib import Path

from tercet.data.journal import Journal
from tercet.data.kinds import as_task_item
from tercet.data.layouts import parse
from tercet.data.records import TaskItem, Unusable
from tercet.messages import UserError, explain, quiet
from tercet.prompting.tasks import BUILT_IN, Task, load_task, merged

MOST_SAVED = 200
# A spreadsheet's first row.
HEADER = re.compile(r"\s*(input|question)s? *\t *(output|answer)s?(\t.*)?\s*", re.IGNORECASE)
NAME = re.compile(r"\w[\w -]{0,59}")


def _read_line(line: str) -> TaskItem:
    if line.lstrip().startswith('{"') and line.rstrip().endswith("}") and '"input"' in line:
        return as_task_item(parse(json.loads(line)))
    if "\t" in line.strip() and "=>" not in line:  # columns from a spreadsheet
        given, *answers = line.split("\t")
    elif line.count("=>") == 1:
        given, _, wanted = line.partition("=>")
        answers = wanted.split("|")
    else:
        raise ValueError('write one "=>" between the input and its answer, or the item as {"input": …, "outputs": […]}')
    return as_task_item(TaskItem(input=given, outputs=answers))


def read_lines(text: str) -> list[TaskItem]:
    """Items as people type them: `input => answer | another answer`."""
    items: list[TaskItem] = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip() and (items or not HEADER.fullmatch(line)):
                items.append(_read_line(line))
        except (ValueError, Unusable, RecursionError) as error:
            raise UserError(f"Line {number}: {explain(error)}") from None
    if not items:
        raise UserError("A task needs at least one item.")
    return merged(items)


def as_lines(items: list[TaskItem]) -> str:
    """What `read_lines` reads back unchanged."""

    def line(item: TaskItem) -> str:
        if any(re.search(r'=>|[|\n\r]|^\{"', text) for text in (item.input, *item.outputs)):
            return json.dumps({"input": item.input, "outputs": item.outputs}, ensure_ascii=False)
        return f"{item.input} => {' | '.join(item.outputs)}"

    return "\n".join(map(line, items))


class TaskLibrary:
    def __init__(self, folder: Path, files: list[str]):
        self.folder = folder
        self._given = {name: load_task(name) for name in (*BUILT_IN, *files)}
        with quiet():
            self._saved = {path.stem: load_task(str(path)) for path in sorted(folder.glob("*.jsonl"))}

    def names(self) -> list[str]:
        return list(self._given | self._saved)

    def get(self, name: str) -> Task:
        """Only by a name on offer, never by a path."""
        if name not in (tasks := self._given | self._saved):
            raise UserError("Choose a task from the list.")
        return tasks[name]

    def save(self, name: str, task: Task, overwrite: bool) -> Path:
        name = name.strip()
        if not NAME.fullmatch(name):
            raise UserError("A task's name has up to 60 letters, digits, spaces, hyphens and underscores.")
        if name.casefold() in map(str.casefold, self._given):
            raise UserError(f"{name} is a built-in or given task. Choose another name.")
        # Names that differ in case alone are one file on Windows and macOS.
        name = next((saved for saved in self._saved if saved.casefold() == name.casefold()), name)
        path = self.folder / f"{name}.jsonl"
        if path.exists() and not overwrite:
            raise UserError(f"A task called {name} is already saved. Choose another name, or tick Replace.")
        if name not in self._saved and len(self._saved) >= MOST_SAVED:
            raise UserError(f"{self.folder} holds {MOST_SAVED} tasks, which is the limit.")
        Journal(path).replace(task.rows())
        self._saved[name] = task
        return path
