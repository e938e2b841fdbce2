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

from tercet.data.json_files import json_rows
from tercet.files import replacing, sync
from tercet.formats import FORMAT_VERSION
from tercet.messages import UserError


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode() + b"\n"


class Journal:
    def __init__(self, path: Path):
        self.path = path
        self._lock = Lock()

    def rows(self) -> Iterator[tuple[str, Any]]:
        """Each row, with its place."""
        if self.path.exists():
            try:
                with self.path.open(encoding="utf-8") as file:
                    yield from json_rows(file, str(self.path))
            except UnicodeDecodeError:  # rows are added as UTF-8
                raise UserError(f"{self.path} is not UTF-8 text; save it as UTF-8") from None

    def append(self, row: dict[str, Any]) -> str:
        """Returns the id by which the row can be removed."""
        row = row | {"id": uuid4().hex, "format_version": FORMAT_VERSION}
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
        with replacing(self.path) as file:
            file.writelines(lines)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Shuts out other threads, and other processes that use the same folder."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock, FileLock(self.path.with_name(f".{self.path.name}.lock")):
            yield
            sync(self.path.parent)  # a new file lasts only once its folder is synced too
