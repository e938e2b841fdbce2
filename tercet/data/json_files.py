"""The rows of a JSON or JSONL text, each with its line, read a piece at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn, TextIO

from tercet.data import limits
from tercet.messages import UserError

PIECE = 2**16
SPACE = re.compile(r"[\s\ufeff]*")  # joined files have a byte-order mark at each joint
WRAPPERS = {"data", "rows", "items", "records", "examples", "train"}  # as in {"data": [rows]}
DECODER = json.JSONDecoder()


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.NESTING):
        parts = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        level = [part for several in parts for part in several if isinstance(part, dict | list)]
    return bool(level)


class _Cursor:
    def __init__(self, file: TextIO, name: str):
        self.file, self.name = file, name
        self.text, self.at, self.line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self.name}, line {self.line}"

    def fail(self, cause: str) -> NoReturn:
        raise UserError(f"{self.place}: {cause}") from None

    def move(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end

    def peek(self) -> str:
        """The next character that is no space; at the end, ""."""
        while True:
            self.move(SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self.at += 1
        return is_next

    def value(self) -> tuple[str, Any]:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                # A fault at the very end of the piece, or in an open string, may only mean that the row goes on.
                is_cut = error.pos > len(self.text) - 10 or error.msg.startswith("Unterminated")
                if is_cut and len(self.text) - self.at > limits.ROW_CHARACTERS:
                    self.fail(limits.TOO_LONG)
                if not is_cut or not self._read_more():
                    line = self.line + self.text.count("\n", self.at, error.pos)
                    self.fail(f"not valid JSON ({error.msg.removesuffix(' at')}, on line {line})")
            except RecursionError:
                self.fail(limits.TOO_DEEP)
            except ValueError:
                self.fail("a number with thousands of digits")
        if end - self.at > limits.ROW_CHARACTERS:
            self.fail(limits.TOO_LONG)
        if sum(self.text.count(mark, self.at, end) for mark in "[{") > limits.NESTING and _is_too_deep(value):
            self.fail(limits.TOO_DEEP)
        place = self.place
        self.move(end)
        return place, value

    def _read_more(self) -> bool:
        rest = self.text[self.at :]
        if more := self.file.read(max(PIECE, len(rest))):  # doubling, so that a long row is parsed only a few times
            self.text, self.at = rest + more, 0
        return bool(more)


def _listed(place: str, rows: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """A list may be all on one line, so its rows are numbered too."""
    return ((f"{at or place} (row {number})", row) for number, (at, row) in enumerate(rows, 1))


def _elements(cursor: _Cursor) -> Iterator[tuple[str, Any]]:
    while not cursor.take("]"):
        yield cursor.value()
        if not cursor.take(",") and cursor.peek() != "]":
            cursor.fail("not valid JSON (the list should go on with a comma, or end with ])")


def json_rows(file: TextIO, name: str) -> Iterator[tuple[str, Any]]:
    """One list of rows, or rows one after another, however they are laid out in lines."""
    cursor = _Cursor(file, name)
    if cursor.take("["):
        yield from _listed(name, _elements(cursor))
    elif cursor.peek():
        place, row = cursor.value()
        lists = [row[key] for key in WRAPPERS & row.keys()] if isinstance(row, dict) and not cursor.peek() else []
        if len(lists) == 1 and isinstance(lists[0], list) and {*map(type, lists[0])} == {dict}:
            yield from _listed(name, (("", one) for one in lists[0]))
        else:
            yield place, row
    while cursor.peek():
        yield cursor.value()
