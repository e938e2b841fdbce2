"""Faster linear layers with the same results: oneDNN on x86, and adapters merged into a copy for sampling."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def _has_onednn(weight: Tensor) -> bool:
    if not weight.is_cpu or not torch.backends.mkldnn.is_available():
        return False
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return on_x86 and (weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _OneDNNProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _onednn_linear(inputs, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs, weight = context.saved_tensors
        for_inputs = _onednn_linear(gradient, weight.T)
        if inputs is None:
            return for_inputs, None
        return for_inputs, _onednn_linear(gradient.flatten(0, -2).T, inputs.flatten(0, -2).T)


class OneDNNLinear(nn.Linear):
    """torch multiplies fp32 with MKL, which runs at under half of oneDNN's speed on AMD processors."""

    def forward(self, inputs: Tensor) -> Tensor:
        product = _OneDNNProduct.apply(inputs, self.weight)
        return product if self.bias is None else product + self.bias


class FusedLoRA(lora.Linear):
    """peft's layer with its scaling and sum folded into the multiply, and no cast of the inputs to fp32."""

    def forward(self, inputs: Tensor) -> Tensor:
        result = self.base_layer(inputs)
        if self.disable_adapters:
            return result
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        low_rank = inputs.flatten(0, -2) @ down.T  # [tokens, rank]
        summed = torch.addmm(result.flatten(0, -2), low_rank, up.T, alpha=self.scaling["default"])
        return summed.view_as(result)


def speed_up_training(model: nn.Module, dtype: torch.dtype) -> None:
    """Only the classes change, so names, weights and saved files stay as they are."""
    for name, module in model.named_modules():
        if type(module) is lora.Linear:
            module.__class__ = FusedLoRA
        elif (
            type(module) is nn.Linear and "lora_" not in name and dtype == torch.float32 and _has_onednn(module.weight)
        ):
            module.__class__ = OneDNNLinear


class FrozenLinear(nn.Module):
    """A snapshot of a layer for inference: its adapter merged, its weight laid out as the CPU reads it."""

    def __init__(self, layer: Any, dtype: torch.dtype):
        super().__init__()
        base = layer.base_layer if isinstance(layer, lora.Linear) else layer
        weight = (base.weight.T if isinstance(base, Conv1D) else base.weight).detach()  # [out, in]
        if isinstance(layer, lora.Linear):
            down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            down, up = down.detach().to(weight.dtype), up.detach().to(weight.dtype)
            weight = torch.addmm(weight, up, down, alpha=layer.scaling["default"])
        self.weight = weight.to(dtype).contiguous()
        self.bias = None if base.bias is None else base.bias.detach().to(dtype)
        self.multiply: Any = nn.functional.linear
        if _has_onednn(self.weight):
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 64)
            self.multiply = _onednn_linear

    def forward(self, inputs: Tensor) -> Tensor:
        return self.multiply(inputs.to(self.weight.dtype), self.weight, self.bias)


def _linear_layers(module: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    for name, child in module.named_children():
        if type(child) in (nn.Linear, OneDNNLinear, Conv1D, FusedLoRA):
            yield module, name, child
        elif not type(child).__module__.startswith("peft"):  # other wrappers read their layer's weight
            yield from _linear_layers(child)


def freeze(model: nn.Module, dtype: torch.dtype) -> None:
    """Replace the linear layers by snapshots."""
    for parent, name, layer in _linear_layers(model):
        setattr(parent, name, FrozenLinear(layer, dtype))


@contextmanager
def frozen(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Snapshots for a while. The trained weights are never touched: unmerging would round them."""
    layers = list(_linear_layers(model))
    try:
        freeze(model, dtype)
        yield
    finally:
        for parent, name, layer in layers:
            setattr(parent, name, layer)
