"""What keeps several processes in step. With one process, each of these just does the work."""

import atexit
import gc
import itertools
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
import torch.distributed as distributed
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env

from tercet.messages import UserError


def state() -> PartialState:
    return PartialState(cpu=not torch.cuda.is_available())


def count() -> int:
    return state().num_processes


def launcher_asks_for_shards() -> bool:
    return parse_flag_from_env("ACCELERATE_USE_FSDP")


def rank() -> int:
    return state().process_index


@cache
def _patient_group() -> Any:
    """For waits of any length, as while people rank. gloo still notices at once when a process dies."""
    atexit.register(_leave)
    return distributed.new_group(backend="gloo", timeout=timedelta(days=7))


def _leave() -> None:
    """A group's threads would abort the process if they outlived Python."""
    _patient_group.cache_clear()
    if distributed.is_initialized():
        distributed.destroy_process_group()
    gc.collect()


class Meeting:
    """Work that one process may need at any time, and that takes all of them. All must make theirs in one order.

    A call returns when the others are ready for it. Those that did not call do `attend` in its place, which they
    get to in a call of another meeting or at the end of `on_each`.
    """

    _numbers = itertools.count()
    _all: ClassVar[WeakValueDictionary[int, "Meeting"]] = WeakValueDictionary()

    def __init__(self, attend: Callable[[], None]):
        self.attend, self.number = attend, next(self._numbers)
        self._all[self.number] = self

    def __call__(self) -> None:
        self.attend_until(self.number)

    @classmethod
    def attend_until(cls, own: int) -> None:
        """The lowest number goes first. So a process that is some layers behind catches up, and then they share."""
        while True:
            distributed.all_reduce(first := torch.tensor(own), distributed.ReduceOp.MIN, _patient_group())
            if first == own:
                return
            cls._all[int(first)].attend()


def on_each[Result](work: Callable[[], Result]) -> list[Result]:
    """Every process's result, on every process. A fault on one is raised on all, so none is left waiting."""
    if count() == 1:
        return [work()]
    group, outcomes = _patient_group(), [None] * count()
    try:
        outcome: Any = work()
    except UserError as error:
        outcome = error
    Meeting.attend_until(sys.maxsize)
    distributed.all_gather_object(outcomes, outcome, group)
    if fault := next((one for one in outcomes if isinstance(one, UserError)), None):
        raise fault
    return outcomes  # type: ignore[return-value]


def wait() -> None:
    on_each(lambda: None)


def on_main[Result](work: Callable[[], Result]) -> Result:
    return on_each(lambda: None if rank() else work())[0]  # type: ignore[return-value]


def share[Item](items: Sequence[Item]) -> Sequence[Item]:
    """This process's run of the items. Joined in the order of the processes, the shares give the items back."""
    return items[len(items) * rank() // count() : len(items) * (rank() + 1) // count()]
