"""Constraints on a reply that a program can check, and accepted answers."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from pydantic.dataclasses import dataclass


def words(text: str) -> list[str]:
    """Runs of non-space that hold a letter or digit, so that a bullet's dash is no word."""
    return [piece for piece in text.split() if any(letter.isalnum() for letter in piece)]


def _whole(phrase: str) -> str:
    return rf"(?<!\w){re.escape(phrase)}(?!\w)"


def holds_answer(text: str, answers: Iterable[str]) -> bool:
    """Whether an answer stands in the text as whole words, in any letter case."""
    return any(re.search(_whole(answer), text, re.IGNORECASE) for answer in answers)


def _has_bullets(text: str, count: int) -> bool:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    bullets = [line[2:].casefold() for line in lines if re.match(r"[-*•] +\S", line)]
    return len(set(bullets)) == len(bullets) == count  # repeating an item does not make up the number


# kind: (type of its value, test)
RULES: dict[str, tuple[type, Callable[[str, Any], bool]]] = {
    "lowercase": (type(None), lambda text, _: text.islower()),
    "uppercase": (type(None), lambda text, _: text.isupper()),
    "no_commas": (type(None), lambda text, _: "," not in text),
    "quotes": (type(None), lambda text, _: text[0] == text[-1] == '"'),
    "max_words": (int, lambda text, most: len(words(text)) <= most),
    "min_words": (int, lambda text, least: len(words(text)) >= least),
    "bullets": (int, _has_bullets),
    "starts_with": (str, lambda text, start: bool(re.match(_whole(start), text))),
    "ends_with": (str, lambda text, end: text.endswith(end)),
    "includes": (str, lambda text, word: holds_answer(text, [word])),
    "excludes": (str, lambda text, word: not holds_answer(text, [word])),
}


@dataclass(frozen=True)
class Check:
    kind: str
    value: int | str | None = None

    def __post_init__(self) -> None:
        if self.kind not in RULES:
            raise ValueError(f"unknown check {self.kind!r}; the checks are {', '.join(RULES)}")
        if not isinstance(self.value, RULES[self.kind][0]):
            raise ValueError(f"{self.value!r} is no value for the check {self.kind!r}")

    def passes(self, reply: str) -> bool:
        """A reply without words passes nothing: silence has no commas, but follows no instruction."""
        return bool(words(reply)) and RULES[self.kind][1](reply.strip(), self.value)
