"""Decoding on a GPU: a static cache, and a step that is recorded once as a CUDA graph and then replayed.

A step is over a thousand small kernels, which take Python longer to launch than the GPU to run.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from tercet.engine.decoding import SlotDecoder
from tercet.engine.networks import Policy
from tercet.messages import explain, say

GROWTH = 128  # positions; each growth of the cache costs a new recording

_say_once = cache(say)


@cache
def _side_stream() -> torch.cuda.Stream:
    """Just one, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream()


@contextmanager
def _raising_on_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def record(work: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A function that runs `work`'s kernels again, on the same memory. Python values in it stay as they were."""
    graph, stream = torch.cuda.CUDAGraph(), _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            # A first run lets the libraries set up, and finds models that read results back, as experts' routers do.
            with _raising_on_waits():
                work()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                result = work()
    except RuntimeError as error:
        _say_once(f"this model decodes without CUDA graphs, which is slower: {explain(error)}")
        return work
    finally:
        torch.cuda.current_stream().wait_stream(stream)

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


class GraphDecoder(SlotDecoder):
    """Every row of the cache takes each step, so no shape changes. A free row is fed a token at position 0."""

    def __init__(self, policy: Policy, remembered_tokens: int):
        super().__init__(policy, remembered_tokens)
        self.replay: Callable[[], Tensor] | None = None

    def keep(self, slots: list[int]) -> None:
        super().keep(slots)
        if not slots:
            self.replay = None  # and with it the graph's memory

    def _resized(self, stored: Tensor, slots: int, positions: int) -> Tensor:
        self.replay = None
        return super()._resized(stored, 1 << (slots - 1).bit_length(), positions + -positions % GROWTH)

    def _feed(self, tokens: list[int], positions: list[int]) -> Tensor:
        rows = len(self.cache[0, 0])
        free = [0] * (rows - len(tokens))
        fed = torch.tensor([tokens + free, range(rows), positions + free], device=self.policy.device)
        if self.replay is None:
            self.fed = fed
            # A cast that autocast had cached would be freed while the graph still reads it.
            with self.policy.autocast(cache=False):
                self.replay = record(partial(self._next_logits, *fed))
        self.fed.copy_(fed)
        return self.replay()[: len(tokens)]
