"""How a network takes gradients over several processes: as replicas (DDP), or in shards (FSDP2)."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from tercet.engine import processes
from tercet.engine.networks import Network
from tercet.messages import UserError


def local(tensor: Any) -> Tensor:
    """This process's part of a tensor, as a view."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


def blocks(network: nn.Module) -> list[nn.Module]:
    """The transformer's layers."""
    return [module for module in network.modules() if isinstance(module, GradientCheckpointingLayer)]


def _recomputed(forward: Any, *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    return checkpoint(forward, *inputs, use_reentrant=False, **options)


def checkpoint_activations(network: nn.Module) -> None:
    """transformers' own switch works only in training mode, which would turn dropout on."""
    for block in blocks(network):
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

    def whole(self) -> AbstractContextManager[None]:
        return nullcontext()


class Sharded:
    """A twin of the network trains, with weights, gradients and optimiser state spread over the processes.

    The network itself has weights only within `whole`. There it is a plain module, so each process can sample and
    score at its own pace.
    """

    is_sharded = True

    def __init__(self, network: Network):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        if not all(part.packs for part in network.modules() if isinstance(part, Network)):
            raise UserError("--shard needs a decoder that Tercet can pack")
        readers = [getattr(part, name, None) for part in network.modules() for name in ("tokenizer", "renderer")]
        shared = {id(part): part for part in chain(network.parameters(), network.buffers(), readers)}
        self.module = copy.deepcopy(network, shared)
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # none is changed in place
        mesh = init_device_mesh(network.device.type, (processes.count(),))
        for part in [*blocks(self.module), self.module]:
            fully_shard(part, mesh=mesh)
        self.weights: list[tuple[Tensor, Any]] = [*zip(network.parameters(), self.module.parameters(), strict=True)]
        self._release()

    def passing(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext()  # gradients that waited for the last pass would be whole, not shards

    @contextmanager
    def whole(self) -> Iterator[None]:
        """All processes must enter it together."""
        for weight, shards in self.weights:
            weight.data = shards.detach().full_tensor()
        try:
            yield
        finally:
            self._release()

    def _release(self) -> None:
        for weight, _ in self.weights:
            weight.data = weight.data.new_empty(0)
