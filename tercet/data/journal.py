"""A JSONL file of people's judgements. A change is on disk, whole, when its call returns."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any
from uuid import uuid4

from filelock import FileLock

from tercet.data.sources import json_rows


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode() + b"\n"


class Journal:
    def __init__(self, path: Path):
        self.path = path
        self._lock = Lock()

    def rows(self) -> Iterator[tuple[str, Any]]:
        """Each row, with its place."""
        return json_rows(self.path) if self.path.exists() else iter(())

    def append(self, row: dict[str, Any]) -> str:
        """Returns the id by which the row can be removed."""
        row = row | {"id": uuid4().hex}
        line = _line(row)
        with self._changing(), self.path.open("a+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 1))
            if file.read(1) not in b"\n":  # an editor may have dropped the last line's end
                line = b"\n" + line
            try:
                while line:
                    line = line[file.write(line) :]
                os.fsync(file.fileno())
            except OSError:  # half a row would make the file unreadable
                file.truncate(size)
                raise
        return row["id"]

    def remove(self, row_id: str) -> None:
        with self._changing():
            lines = self.path.read_bytes().splitlines(keepends=True)
            self._write(line for line in lines if row_id.encode() not in line)

    def replace(self, rows: Iterable[dict[str, Any]]) -> None:
        with self._changing():
            self._write(map(_line, rows))

    def _write(self, lines: Iterable[bytes]) -> None:
        partial = self.path.with_name(f".{self.path.name}.partial")
        with partial.open("wb") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Shuts out other threads, and other processes that use the same folder."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock, FileLock(self.path.with_name(f".{self.path.name}.lock")):
            yield
            if os.name == "posix":  # a new or replaced file lasts only once its folder is synced too
                folder = os.open(self.path.parent, os.O_RDONLY)
                try:
                    os.fsync(folder)
                finally:
                    os.close(folder)
