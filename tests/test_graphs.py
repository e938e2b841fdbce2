"""Replayed decoding gives the plain replies. With a GPU the graphs are real; without, a stand-in replays."""

from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest
import torch
from tiny import PACKED, count_fed, disturb, make_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tercet.engine import adapters, decoding, graphs, models
from tercet.engine.sampler import Request, Sampler

WAITS = ("_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "lift_fresh")


class Tape(TorchDispatchMode):
    """As a CUDA graph does, it repeats each operation on the tensors and numbers that it first saw."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__ in WAITS:
            raise RuntimeError(f"{operation} would wait for the GPU")
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        for operation, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture(autouse=True)
def graph_support(monkeypatch):
    monkeypatch.setattr(graphs, "GROWTH", 8)
    graphs._say_once.cache_clear()
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Tape)
        monkeypatch.setattr(torch.cuda, "graph", lambda tape, **_: tape)
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
        monkeypatch.setattr(torch.cuda, "current_stream", MagicMock())
        monkeypatch.setattr(graphs, "_side_stream", MagicMock())
        monkeypatch.setattr(graphs, "_raising_on_waits", Tape)


def replies(policy, decoder):
    sampler = Sampler(policy)
    sampler.slots, sampler.decoder = 3, decoder(policy, remembered_tokens=100)  # slots are freed and filled again
    shapes = [(3, 60), (9, 4), (30, 12), (1, 1), (2, 25), (40, 9), (5, 3)]
    requests = [Request(list(range(n + 5, 2 * n + 5)), limit, seed=n) for n, limit in shapes]
    with policy.frozen():
        return [request.tokens for request in sampler.complete(requests)]


def load(folder):
    policy = models.load_policy(folder, models.load_renderer(folder), "fp32", 4)
    adapters.make_trainable(policy, 4)
    disturb(policy)
    policy.renderer.stop_ids = set()
    return policy


@pytest.mark.parametrize("kind", PACKED)
def test_replays_give_the_same_replies_and_seldom_run_the_model(kind, tmp_path, monkeypatch):
    policy = load(make_model(tmp_path, kind))
    fed = count_fed(monkeypatch)
    expected = replies(policy, decoding.SlotDecoder)
    passes = len(fed)
    assert replies(policy, graphs.GraphDecoder) == expected
    assert len(fed) - passes < passes / 3


def test_a_model_that_reads_results_back_decodes_without_graphs(base, capsys):
    policy = load(base)
    policy.model.model.norm.register_forward_hook(lambda _, inputs, states: states if states.any() else None)
    assert replies(policy, graphs.GraphDecoder) == replies(policy, decoding.SlotDecoder)
    assert capsys.readouterr().err.count("without CUDA graphs") == 1
