"""Faster linear layers with the same results: oneDNN on x86, and adapters merged into a copy for sampling."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

SAME_INPUT = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def _has_onednn(weight: Tensor) -> bool:
    if not weight.is_cpu or not torch.backends.mkldnn.is_available():
        return False
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return on_x86 and (weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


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


class OneDNNConv1D(Conv1D):
    """The same for GPT-2, whose weights are [in, out]."""

    def forward(self, inputs: Tensor) -> Tensor:
        return _OneDNNProduct.apply(inputs, self.weight.T) + self.bias


class FusedLoRA(lora.Linear):
    """peft's layer with its scaling and sum folded into the multiply, and no cast of the inputs to fp32."""

    def forward(self, inputs: Tensor) -> Tensor:
        result = self.base_layer(inputs)
        if self.disable_adapters:
            return result
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        if isinstance(self.base_layer, OneDNNLinear | OneDNNConv1D):
            return result + _OneDNNProduct.apply(_OneDNNProduct.apply(inputs, down) * self.scaling["default"], up)
        low_rank = inputs.flatten(0, -2) @ down.T  # [tokens, rank]
        summed = torch.addmm(result.flatten(0, -2), low_rank, up.T, alpha=self.scaling["default"])
        return summed.view_as(result)


def speed_up_training(model: nn.Module, dtype: torch.dtype) -> None:
    """Only the classes change, so names, weights and saved files stay as they are."""
    faster: dict[type, type] = {lora.Linear: FusedLoRA}
    if dtype == torch.float32 and _has_onednn(next(model.parameters())):
        faster |= {nn.Linear: OneDNNLinear, Conv1D: OneDNNConv1D}
    for name, module in model.named_modules():
        if type(module) in faster and "lora_" not in name:
            module.__class__ = faster[type(module)]


def _merged(layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """A layer's weight [out, in] with its adapter added in, and its bias."""
    base = layer.base_layer if isinstance(layer, lora.Linear) else layer
    weight = (base.weight.T if isinstance(base, Conv1D) else base.weight).detach()
    if isinstance(layer, lora.Linear):
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        down, up = down.detach().to(weight.dtype), up.detach().to(weight.dtype)
        weight = torch.addmm(weight, up, down, alpha=layer.scaling["default"])
    return weight.to(dtype).contiguous(), None if base.bias is None else base.bias.detach().to(dtype)


class Product:
    """One multiply for layers that read the same input, with the weights laid out as the CPU reads them."""

    def __init__(self, layers: list[Any], dtype: torch.dtype):
        weights, biases = zip(*(_merged(layer, dtype) for layer in layers), strict=True)
        self.sizes = [len(weight) for weight in weights]
        self.weight = torch.cat(weights) if len(layers) > 1 else weights[0]
        self.bias = None
        if any(bias is not None for bias in biases):
            self.bias = torch.cat(
                [w.new_zeros(len(w)) if b is None else b for w, b in zip(weights, biases, strict=True)]
            )
        self.multiply: Any = nn.functional.linear
        if _has_onednn(self.weight):
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 64)
            self.multiply = _onednn_linear
        self.waiting: dict[int, tuple[Tensor, Tensor]] = {}  # (inputs, result) for the layers yet to ask

    def part(self, index: int, inputs: Tensor) -> Tensor:
        given, result = self.waiting.pop(index, (None, inputs))
        if given is inputs:
            return result
        result = self.multiply(inputs.to(self.weight.dtype), self.weight, self.bias)
        if len(self.sizes) == 1:
            return result
        parts = result.split_with_sizes(self.sizes, dim=-1)
        self.waiting = {other: (inputs, part) for other, part in enumerate(parts) if other != index}
        return parts[index]


class FrozenLinear(nn.Module):
    """A snapshot of a layer, for inference."""

    def __init__(self, product: Product, index: int):
        super().__init__()
        self.product, self.index = product, index
        self.weight = product.weight  # some models ask it for its type

    def forward(self, inputs: Tensor) -> Tensor:
        return self.product.part(self.index, inputs)


def _linear_layers(module: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    for name, child in module.named_children():
        if type(child) in (nn.Linear, OneDNNLinear, Conv1D, OneDNNConv1D, FusedLoRA):
            yield module, name, child
        elif not type(child).__module__.startswith("peft"):  # other wrappers read their layer's weight
            yield from _linear_layers(child)


def freeze(model: nn.Module, dtype: torch.dtype) -> None:
    """Replace the linear layers by snapshots."""
    families: dict[tuple[nn.Module, str], list[str]] = {}
    for parent, name, _ in _linear_layers(model):
        # On a GPU the joined copy would double the weights' memory.
        eldest = SAME_INPUT.get(name, name) if next(parent.parameters()).is_cpu else name
        families.setdefault((parent, eldest), []).append(name)
    for (parent, _), names in families.items():
        product = Product([getattr(parent, name) for name in names], dtype)
        for index, name in enumerate(names):
            setattr(parent, name, FrozenLinear(product, index))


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
