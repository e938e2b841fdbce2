"""What Tercet says to its user. Results go to stdout; everything here goes to stderr."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pydantic import ValidationError
from tqdm import tqdm

_quiet = ContextVar("quiet", default=False)


class UserError(Exception):
    """A fault that the user can fix. Commands show it without a traceback."""


class RewardFailed(UserError):
    """A fault in a reward, or in another function of the user's. The model is none the worse for it."""


def is_main_process() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


@contextmanager
def quiet() -> Iterator[None]:
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def say(text: str) -> None:
    if is_main_process() and not _quiet.get():
        tqdm.write(text, file=sys.stderr)


class Bar(tqdm):
    def refresh(self, *arguments: Any, **options: Any) -> None:
        if self.format_dict["elapsed"] >= self.delay:  # a message would bring it out early, and leave it there
            super().refresh(*arguments, **options)


def progress(label: str, total: int | None, unit: str, items: Iterable[Any] | None = None, **more: Any) -> tqdm:
    # A log file gets a line now and then, not ten a second.
    interval = 0.2 if sys.stderr.isatty() else 20
    more |= {"mininterval": interval, "maxinterval": interval, "disable": not is_main_process()}
    return Bar(items, desc=label, total=total, unit=unit, **more)


def explain(error: BaseException) -> str:
    """A library's error as one line."""
    if not isinstance(error, ValidationError):
        return str(error).strip().partition("\n")[0] or type(error).__name__
    first = error.errors()[0]
    field = ".".join(str(part) for part in first["loc"])
    plain = {"missing": "is required", "unexpected_keyword_argument": "is not a known name"}
    if first["type"] in plain:
        return f"{field} {plain[first['type']]}"
    cause = first["msg"].removeprefix("Value error, ")
    return f"{field}: {cause} (got {first['input']!r:.60})" if field else cause
