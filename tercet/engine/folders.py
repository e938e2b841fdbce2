"""A stage's --out folder: claimed before training, and finished when summary.json appears."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict
from itertools import count, repeat, takewhile
from pathlib import Path
from typing import Any

from tercet.data import starter
from tercet.messages import UserError, is_main_process, say

FORMAT_VERSION = 1
PATHS = ("model", "data", "reward", "reference", "ptx_data", "loss")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise UserError(f"{path} is not valid JSON") from None


def write_json(path: Path, value: Any) -> None:
    """Whole or not at all."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    partial.replace(path)


def read_jsonl(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_jsonl(path: Path, rows: Iterable[Any]) -> int:
    with path.open("w", encoding="utf-8") as file:
        return len([file.write(json.dumps(row, ensure_ascii=False) + "\n") for row in rows])


def absolute(model: str) -> str:
    """A model's location, as it can be found from any working directory."""
    return str(Path(model).resolve()) if Path(model).exists() else model


def _identity(location: str) -> str:
    """What an input is, wherever it lies: a file's content, a stage's own record, or a hub id."""
    if location in starter.NAMES and not Path(location).is_file():
        return starter.fingerprint(location)
    for name in (location, location.partition("?")[0], location.rpartition(":")[0]):
        path, options = Path(name), location[len(name) :]
        if name and path.is_dir():
            if (path / "settings.json").is_file():
                return str(read_json(path / "settings.json").get("identity")) + options
            return str(sorted((file.name, file.stat().st_size) for file in path.iterdir())) + options
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() + options
    return location


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def was_trained_against(reward: str, model: str, chosen_by: str | None = None) -> bool:
    """Whether PPO optimised the model, or one that it came from, against this reward; or best-of-n used it."""
    identity, seen = _identity(reward), set()
    while (path := Path(model, "settings.json").resolve()).is_file() and path not in seen:
        seen.add(path)
        record = read_json(path)
        if _digest([identity]) in (record.get("identity", {}).get("reward"), *record.get("rewards", ())):
            return True
        model = record.get("settings", {}).get("model", model)
    return chosen_by is not None and _identity(chosen_by) == identity


def round_folders(run: Path) -> list[Path]:
    """Those of a run's rounds whose PPO is finished. The first round's is the run's own."""
    folders = (run / f"round-{number}" if number > 1 else run for number in count(1))
    return list(takewhile(lambda folder: (folder / "ppo" / "summary.json").is_file(), folders))


def check_is_ours(out: Path, marker: str) -> None:
    """Refuse an --out that is a file, or that holds files but not the one that this command writes first."""
    if out.is_file():
        raise UserError(f"--out {out} is a file, not a folder")
    if is_main_process() and out.is_dir() and any(out.iterdir()) and not (out / marker).is_file():
        raise UserError(f"{out} holds files that this command did not write; choose another --out")


class Folder:
    def __init__(self, out: str | Path, settings: Any):
        """Refuses a folder that holds anything but this very stage, finished or not."""
        self.path = Path(out)
        values = asdict(settings)
        locations = {name: values[name] for name in PATHS if values.get(name)}
        inputs = {
            name: [_identity(one) for one in ([value] if isinstance(value, str) else value)]
            for name, value in locations.items()
        }
        recipe = {name: value for name, value in values.items() if name != "out"} | inputs
        digests = {name: _digest(value) for name, value in recipe.items()}
        self.record = {"format_version": FORMAT_VERSION, "settings": values, "identity": digests}
        if "reward_weights" in values:  # a reward with no weight is only watched
            weighted = zip(inputs["reward"], values["reward_weights"] or repeat(1), strict=False)
            self.record["rewards"] = [_digest([one]) for one, weight in weighted if weight]
        check_is_ours(self.path, "settings.json")
        if (self.path / "settings.json").is_file():
            self._check_same(read_json(self.path / "settings.json"), digests, settings)

    def _check_same(self, earlier: Any, digests: dict[str, str], settings: Any) -> None:
        if not isinstance(earlier, dict) or "identity" not in earlier:
            raise UserError(f"{self.path} holds files that Tercet did not write; choose another --out")
        # A setting that is newer than the folder was at its default.
        fields = settings.__pydantic_fields__.items()
        defaults = {name: _digest(field.get_default(call_default_factory=True)) for name, field in fields}
        defaults.pop("out", None)
        changed = [name for name, digest in (defaults | earlier["identity"]).items() if digests.get(name) != digest]
        if changed and (self.path / "summary.json").is_file():
            raise UserError(
                f"{self.path} holds a finished result made with another {', '.join(changed)}; "
                "choose another --out, or delete that folder"
            )

    def summary(self) -> dict[str, Any] | None:
        """The summary of a finished stage."""
        if not (self.path / "summary.json").is_file():
            return None
        say(f"{self.path} is already finished; skipping")
        return read_json(self.path / "summary.json")

    def begin(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.path / "settings.json", self.record)

    def finish(self, summary: dict[str, Any]) -> dict[str, Any]:
        write_json(self.path / "summary.json", summary)
        return summary
