"""Weights of which each process keeps a part, and a model that gathers them one layer at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from tercet.engine import hardware, processes


def blocks(network: nn.Module) -> list[nn.Module]:
    """The transformer's layers."""
    return [module for module in network.modules() if isinstance(module, GradientCheckpointingLayer)]


def begin() -> Any:
    """Returns the mesh of devices that weights are spread over."""
    hardware.return_large_tensors()
    return torch.distributed.init_device_mesh(hardware.device().type, (processes.count(),))


def local(tensor: Any) -> Tensor:
    """This process's part of a tensor, as a view."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


def keep_only(weight: Any, parts: Any) -> None:
    """Leaves a stand-in that has the weight's shape, type and device, and takes no memory. Any use of it shows."""
    weight.parts = parts
    weight.data = torch.full((), torch.nan, dtype=parts.dtype, device=hardware.device()).expand(parts.shape)


def spread_weights(module: nn.Module) -> list[Any]:
    return [weight for weight in module.parameters() if hasattr(weight, "parts")]


@contextmanager
def gathered(weights: Iterable[Any], place: Callable[[Tensor], Tensor] = lambda whole: whole) -> Iterator[None]:
    """All processes must enter it together."""
    stand_ins = {weight: weight.data for weight in weights}
    try:
        with torch.inference_mode(False):  # which the sampler is in, and whose tensors a weight cannot hold
            for weight in stand_ins:
                weight.data = place(weight.parts.detach().full_tensor())
        yield
    finally:
        for weight, stand_in in stand_ins.items():
            weight.data = stand_in


class GatheringPass:
    """A layer's `forward`. A process that has no use for the layer just then lends its part."""

    def __init__(self, block: nn.Module):
        self.block, self.forward = block, block.forward
        self.wait_for_all = processes.Meeting(partial(self._gathered, lambda: None))

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        self.wait_for_all()
        return self._gathered(partial(self.forward, *inputs, **options))

    def _gathered(self, work: Callable[[], Any]) -> Any:
        with gathered(spread_weights(self.block)):
            result = work()
        torch.clear_autocast_cache()  # or it would keep a bf16 copy of every layer
        return result


def is_by_layer(model: nn.Module) -> bool:
    return any(isinstance(block.forward, GatheringPass) for block in blocks(model))


def spread(model: nn.Module, dtype: torch.dtype) -> None:
    """Spread the layers' weights over the processes, which must all call this.

    The weights should still be views of their file. Then they are read one by one, and never held together.
    """
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, in_blocks = begin(), {weight for block in blocks(model) for weight in block.parameters()}
    for weight in model.parameters():
        whole = weight.detach().to(hardware.device(), dtype, copy=True)
        if weight in in_blocks:
            keep_only(weight, distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None))
        else:
            weight.data = whole
    for block in blocks(model):
        block.forward = GatheringPass(block)
