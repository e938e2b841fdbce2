"""When a run's recipe or data has changed, what it made before is kept in its folder earlier/N."""

import shutil
from functools import cached_property
from itertools import count
from pathlib import Path

from tercet.engine.folders import Folder, round_folders
from tercet.files import read_json, write_json
from tercet.messages import say

TOLD = ("summary.json", "report.html")  # of the run as it was


class Earlier:
    def __init__(self, run: Path, rounds: int):
        self.run, self.rounds = run, rounds

    def make_way(self, folder: Folder) -> None:
        """The stages after a changed one have another input, so each of them comes here in its turn."""
        if changed := folder.changes():
            say(f"{folder.path} was made with another {', '.join(changed)}; it is kept in {self._place}")
            if folder.path.parent.name != "evaluation":  # rounds that are not asked for now would not get their turn
                for later in reversed(round_folders(self.run)[self.rounds :]):
                    self._move(later)
            self._move(folder.path)

    @cached_property
    def _place(self) -> Path:
        place = next(path for number in count(1) if not (path := self.run / "earlier" / str(number)).exists())
        place.mkdir(parents=True)
        shutil.copy(self.run / "run.json", place)
        for name in TOLD:
            if (self.run / name).is_file():
                (self.run / name).rename(place / name)
        return place

    def _move(self, source: Path) -> None:
        target = self._place / source.relative_to(self.run)
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
        # An adapter names its base by path, and another model is about to take that path.
        for path in self.run.rglob("adapter/adapter_config.json"):
            base = Path((config := read_json(path))["base_model_name_or_path"])
            if base.is_relative_to(source.resolve()):
                moved = target.resolve() / base.relative_to(source.resolve())
                write_json(path, config | {"base_model_name_or_path": str(moved)})
