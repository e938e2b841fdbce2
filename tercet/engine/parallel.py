"""How a network takes gradients over several processes: as replicas (DDP), or in shards (FSDP2)."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tercet.engine import processes, shards
from tercet.engine.networks import Network
from tercet.messages import UserError


def _recomputed(forward: Any, *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    torch.clear_autocast_cache()  # or it would keep a bf16 copy of every layer
    return checkpoint(forward, *inputs, use_reentrant=False, **options)


def checkpoint_activations(network: nn.Module) -> None:
    """transformers' own switch works only in training mode, which would turn dropout on."""
    for block in shards.blocks(network):
        block.forward = partial(_recomputed, block.forward)


class Replicated:
    """Every process holds the whole network. This also serves for one process."""

    is_sharded = False

    def __init__(self, network: Network):
        self.module: Any = network
        if processes.count() > 1:
            self.module = DistributedDataParallel(network)

    def passing(self, is_last: bool) -> AbstractContextManager[Any]:
        """Gradients are exchanged only in the last pass before an update."""
        return nullcontext() if is_last or processes.count() == 1 else self.module.no_sync()

    def usable(self) -> AbstractContextManager[None]:
        return nullcontext()

    def saveable(self) -> AbstractContextManager[None]:
        return nullcontext()


class Sharded:
    """A twin of the network trains, with weights, gradients and optimiser state spread over the processes.

    The network itself can run only within `usable`, where each process samples and scores at its own pace. It has
    all its weights there, unless it was loaded by layer.
    """

    is_sharded = True

    def __init__(self, network: Network):
        from torch.distributed.fsdp import fully_shard

        if not all(part.packs for part in network.modules() if isinstance(part, Network)):
            raise UserError("--shard needs a decoder that Tercet can pack")
        self.network, self.module, mesh = network, _twin(network), shards.begin()
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # none is changed in place
        for block, twin in zip(shards.blocks(network), shards.blocks(self.module), strict=True):
            with shards.gathered(shards.spread_weights(block)):
                fully_shard(twin, mesh=mesh)
            _hand_over(block, twin)
        _hand_over(network, fully_shard(self.module, mesh=mesh))

    def passing(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext()  # gradients that waited for the last pass would be whole, not shards

    @contextmanager
    def usable(self) -> Iterator[None]:
        """All processes must enter it together."""
        layers = shards.blocks(self.network) if self.network.by_layer else []
        left_out = {weight for block in layers for weight in block.parameters()}
        with shards.gathered(weight for weight in self.network.parameters() if weight not in left_out):
            yield
            processes.wait()  # others may still need this one's parts

    def saveable(self) -> AbstractContextManager[None]:
        """The trained weights, in the first process's main memory."""
        trained = (weight for weight in self.network.model.parameters() if weight.requires_grad)
        return shards.gathered(trained, lambda whole: whole.new_empty(0) if processes.rank() else whole.cpu())


def _twin(network: Network) -> Any:
    """Other modules around the same weights."""
    shared: list[Any] = [*network.parameters(), *network.buffers()]
    shared += [getattr(part, name, None) for part in network.modules() for name in ("tokenizer", "renderer")]
    shared += [vars(block).get("forward") for block in shards.blocks(network)]
    twin = copy.deepcopy(network, {id(part): part for part in shared})
    for block in shards.blocks(twin):
        vars(block).pop("forward", None)  # FSDP does the gathering there
    return twin


def _hand_over(module: nn.Module, twin: Any) -> None:
    for weight, parts in zip(module.parameters(), twin.parameters(), strict=True):
        shards.keep_only(weight, parts)
