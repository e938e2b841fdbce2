"""A row of metrics for each step: in metrics.jsonl, and in any tracker that was asked for."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS

from tercet.files import sync, writing
from tercet.messages import UserError

PROJECT = "tercet"


def check_trackers(names: Sequence[str]) -> None:
    for name in names:
        if not find_spec(name):
            raise UserError(f"--track {name} needs that package: pip install {name}")


class Log:
    """For the main process."""

    def __init__(self, folder: Path, track: Sequence[str]):
        self.folder, self.path, self.track = folder, folder / "metrics.jsonl", track
        self.trackers: list[Any] = []

    def begin(self, steps: int, settings: dict[str, Any]) -> None:
        """Keep the rows of the first `steps` steps. Any after them are about to be taken again."""
        with writing(self.path), self.path.open("a+b") as file:
            file.seek(0)
            file.truncate(sum(map(len, islice(file, steps))))
        options: dict[str, dict[str, Any]] = {
            "tensorboard": {"run_name": "tensorboard", "logging_dir": self.folder, "purge_step": steps + 1},
            "wandb": {"run_name": PROJECT, "name": str(self.folder), "dir": self.folder},
            "trackio": {"run_name": PROJECT, "name": str(self.folder), "resume": "allow"},
        }
        plain = {name: value if isinstance(value, int | float) else str(value) for name, value in settings.items()}
        self.trackers = [LOGGER_TYPE_TO_CLASS[name](**options[name]) for name in dict.fromkeys(self.track)]
        for tracker in self.trackers:
            with redirect_stdout(sys.stderr):  # trackio talks there, and stdout is for results
                tracker.start()
                tracker.store_init_configuration(plain)

    def add(self, row: dict[str, Any]) -> None:
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        for tracker in self.trackers:
            tracker.log({name: value for name, value in row.items() if name != "step"}, step=row["step"])

    def sync(self) -> None:
        with writing(self.path):
            sync(self.path)

    def end(self, summary: dict[str, Any]) -> None:
        numbers = {f"summary/{name}": value for name, value in summary.items() if type(value) in (int, float)}
        for tracker in self.trackers:
            if numbers:
                tracker.log(numbers, step=summary["steps"])
            with redirect_stdout(sys.stderr):
                tracker.finish()
