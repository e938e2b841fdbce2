"""One thread that runs the models for many callers.

Threads that each ran torch would fight over the cores. Here their requests share a batch instead.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Condition
from typing import Any

from tercet.engine.sampler import Request, Sampler


class Worker:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "tercet-models")  # jobs take turns, and a sampler's step is one job
        self._stepping: set[Sampler] = set()
        self._changed = Condition()

    def submit[Result](self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        return self._thread.submit(function, *arguments)

    def call[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        return self.submit(function, *arguments).result()

    def iterate[Result](self, steps: Iterator[Result]) -> Iterator[Result]:
        """A long job, a step at a time. It runs only while the caller keeps asking."""
        end: Any = object()
        while (result := self.call(next, steps, end)) is not end:
            yield result

    def add(self, sampler_of: Callable[[], Sampler], requests: list[Request]) -> None:
        """Returns at once. Each request ends up done, with an `error` if its model failed to load or to run."""
        self._thread.submit(self._add, sampler_of, requests)

    def wait(self, is_ready: Callable[[], bool], seconds: float | None = None) -> None:
        """`is_ready` is asked again when any request begins or ends: waking callers for each token would slow it."""
        with self._changed:
            self._changed.wait_for(is_ready, seconds)

    def _add(self, sampler_of: Callable[[], Sampler], requests: list[Request]) -> None:
        try:
            sampler = sampler_of()
        except Exception as error:
            return self._fail(requests, error)
        for request in requests:
            sampler.add(request)
        if sampler not in self._stepping:
            self._stepping.add(sampler)
            self._step(sampler)

    def _step(self, sampler: Sampler) -> None:
        requests = [*sampler.live, *sampler.waiting]
        try:
            extended = sampler.step()
        except Exception as error:  # it goes to the callers, and the next requests find a clean sampler
            extended = []
            sampler.reset()
            self._fail(requests, error)
        if not extended or any(request.done or len(request.tokens) == 1 for request in extended):
            self._notify()
        if extended:
            self._thread.submit(self._step, sampler)
        else:
            self._stepping.remove(sampler)

    def _fail(self, requests: list[Request], error: Exception) -> None:
        for request in requests:
            if not request.done:
                request.error, request.done = error, True
        self._notify()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()
