"""What a stage was made from, as digests: enough to tell later whether its inputs have changed."""

import hashlib
from dataclasses import asdict
from itertools import repeat
from pathlib import Path
from typing import Any

from tercet.data import starter
from tercet.files import read_json
from tercet.formats import FORMAT_VERSION

INPUTS = ("model", "data", "reward", "reference", "ptx_data", "loss")
# These decide how a result is reached and where it goes, not what it is.
INCIDENTAL = {"out", "max_dropped", "save_every", "activation_checkpointing", "shard", "by_layer", "memory_gb", "track"}
FOLDERS = "folder contents"
WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx")


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        if path.suffix not in WEIGHT_FILES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        size = path.stat().st_size  # gigabytes; and training changes weights all through them
        return _digest([file.read(2**14) for _ in map(file.seek, range(0, size, max(2**14, size // 1024)))])


def _local(location: str) -> tuple[Path | None, str]:
    """The file or folder that a location names, and what follows its name."""
    names = (location, location.partition("?")[0], location.rpartition(":")[0])
    name = next((name for name in names if name and (Path(name).is_dir() or Path(name).is_file())), None)
    return (Path(name), location[len(name) :]) if name else (None, "")


def _identity(location: str) -> str:
    """What an input is, wherever it lies: a file's content, a stage's own record, or a hub id."""
    if location in starter.NAMES and not Path(location).is_file():
        return starter.fingerprint(location)
    path, options = _local(location)
    if path is None:
        return location
    if path.is_file():
        return _file_digest(path) + options
    if (path / "settings.json").is_file():
        return str(read_json(path / "settings.json").get("identity")) + options
    return str(sorted((file.name, file.stat().st_size) for file in path.iterdir())) + options


def _given(settings: Any) -> dict[str, list[str]]:
    values = ((name, getattr(settings, name, None)) for name in INPUTS)
    return {name: [value] if isinstance(value, str) else value for name, value in values if value}


def plain_folders(settings: Any) -> list[Path]:
    """The inputs that are folders, and that Tercet did not make."""
    paths = (_local(one)[0] for several in _given(settings).values() for one in several if one not in starter.NAMES)
    return [path for path in paths if path and path.is_dir() and not (path / "settings.json").is_file()]


def _contents(path: Path) -> list[str]:
    files = (file for file in sorted(path.rglob("*")) if file.is_file())
    return [_file_digest(file) for file in files if not any(part[0] == "." for part in file.relative_to(path).parts)]


def record_of(settings: Any) -> dict[str, Any]:
    """What goes in settings.json."""
    values = asdict(settings)
    inputs = {name: list(map(_identity, locations)) for name, locations in _given(settings).items()}
    digests = {name: _digest(value) for name, value in (values | inputs).items() if name not in INCIDENTAL}
    if contents := [digest for folder in plain_folders(settings) for digest in _contents(folder)]:
        digests[FOLDERS] = _digest(contents)
    record = {"format_version": FORMAT_VERSION, "settings": values, "identity": digests}
    if "reward_weights" in values:  # a reward with no weight is only watched
        weighted = zip(inputs["reward"], values["reward_weights"] or repeat(1), strict=False)
        record["rewards"] = [_digest([one]) for one, weight in weighted if weight]
    return record


def changes(earlier: dict[str, Any], record: dict[str, Any], settings: Any) -> list[str]:
    """The settings and inputs in which two records differ. One that is newer than `earlier` was at its default."""
    fields = settings.__pydantic_fields__.items()
    defaults = {name: _digest(field.get_default(call_default_factory=True)) for name, field in fields}
    before = (defaults | earlier["identity"]).items()
    return [name for name, digest in before if name not in INCIDENTAL and record["identity"].get(name) != digest]


def was_trained_from(stage: Path, model: str) -> bool:
    """Whether that model is still what it was when the stage began from it."""
    return read_json(stage / "settings.json")["identity"]["model"] == _digest([_identity(model)])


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
