"""Read and write the files of a stage. One that is written here is whole or absent, even after a power cut."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from tercet.formats import check_version
from tercet.messages import UserError, explain

PARTIAL = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """For a full disk, which each library reports in its own way."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        if not isinstance(cause, OSError) and "os error" not in str(cause):
            raise
        raise UserError(f"cannot write {path}: {explain(cause)}") from error


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    partial = path.with_name(path.name + PARTIAL)
    try:
        with writing(path):
            with partial.open("wb") as file:
                yield file
            sync(partial)
            partial.replace(path)
            sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """A place for libraries to write in. Its files move into `folder` once all are whole.

    A kill leaves their temporary files, as large as the weights, only there, and the next call clears them.
    """
    partial = folder / PARTIAL
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with writing(folder):
            (place := partial / folder.resolve().name).mkdir(parents=True)  # llama.cpp names a model after its folder
            yield place
            usual_mode = place.stat().st_mode & 0o666
            moves = {path: folder / path.relative_to(place) for path in place.rglob("*") if path.is_file()}
            for path in moves:
                with suppress(OSError):  # not every file system has modes
                    path.chmod(usual_mode)  # safetensors makes files that only their owner can read
                sync(path)
            for path, target in moves.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)
            for parent in {target.parent for target in moves.values()}:
                sync(parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def read_json(path: Path) -> Any:
    try:
        value = json.loads(path.read_bytes())
    except ValueError:
        raise UserError(f"{path} is not valid JSON") from None
    check_version(value, path)
    return value


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n")


def read_jsonl(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_jsonl(path: Path, rows: Iterable[Any]) -> int:
    with replacing(path) as file:
        return sum(bool(file.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")) for row in rows)


def absolute(model: str) -> str:
    """A model's location, as it can be found from any working directory."""
    return str(Path(model).resolve()) if Path(model).exists() else model
