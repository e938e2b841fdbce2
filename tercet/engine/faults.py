"""What can end a long run from outside: a signal, or the end of the memory."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from tercet.messages import UserError, explain, say

SIGNALS = (signal.SIGINT, signal.SIGTERM)
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
LESS_MEMORY = (
    "try --activation-checkpointing, or a lower --max-length, --load-in-4bit or a smaller model; "
    "or with several processes, --shard or --by-layer"
)


def not_finite(what: str) -> UserError:
    return UserError(f"{what} not finite; if training has diverged, try a lower --learning-rate")


class Signals:
    """Holds back Ctrl-C and SIGTERM until the step is done and saved. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.received = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        is_main_thread = threading.current_thread() is threading.main_thread()  # no other gets signals
        handlers = {number: signal.signal(number, self._note) for number in SIGNALS if is_main_thread}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: Any) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
        os.write(2, b"\nstopping after this step; press Ctrl-C again to lose it\n")  # print is not re-entrant


def exit_as(number: int, saved: int, steps: int) -> NoReturn:
    say(f"saved after {saved} of {steps} steps; the same command goes on from there")
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def explaining_memory(advice: str = LESS_MEMORY) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not any(words in str(error).lower() for words in OUT_OF_MEMORY):
            raise
        raise UserError(f"out of memory ({explain(error):.100}); {advice}") from None
