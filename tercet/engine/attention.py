"""Attention over a packed row, plugged into stock transformers models through `AttentionInterface`.

Shapes: query [1, heads, tokens, size]; key and value [1, kv_heads, tokens, size]; result [1, tokens, heads, size].
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from tercet.engine.packing import Row, Segment

IMPLEMENTATION = "tercet"
CALL_COST = 4096  # in attention scores: segments share a masked call if that wastes no more than this
MULTIPLIED_SCORES = range(6000, 2**24)  # below, the kernel is as fast; above, a mask would take too much memory
KEPT_SCORES = 2**18  # for the backward pass, in one call
SLICE = 256


class Attend(Protocol):
    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor: ...


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("this model changes its attention scores")
    config: Any = module.config
    layer: Any = module.layer_idx
    kinds = getattr(config, "layer_types", None)
    slides = not kinds or kinds[layer] == "sliding_attention"
    window = getattr(config, "sliding_window", None) if slides else None
    return attend(layer, query, key, value, options.get("scaling"), window), None


AttentionInterface.register(IMPLEMENTATION, _attention)


def multiplied_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Attention as two multiplies, which on a CPU beat the attention kernel two to three times in bf16.

    Heads that share keys pose as one run of queries, so the keys are read once. The mask covers the last keys.
    """
    grouped = (query * (scale or query.shape[3] ** -0.5)).reshape(*key.shape[:2], -1, query.shape[3])
    scores = (grouped @ key.mT).view(*query.shape[:3], -1)
    scores.detach()[..., key.shape[2] - mask.shape[-1] :].add_(mask)  # unrecorded: a constant changes no gradient
    return (scores.softmax(dim=-1).view(*grouped.shape[:3], -1) @ value).view(*query.shape[:3], -1)


Slice = tuple[int, Tensor]  # how many keys some queries see, and the mask from the first key that it hides


def _slices(mask: Tensor) -> list[Slice]:
    """A few queries at a time, each with the keys up to its end, which skips most of the hidden half."""
    slices, seen = [], mask.shape[1] - len(mask)
    for rows in mask.split(SLICE if mask.numel() > KEPT_SCORES else len(mask)):
        seen += len(rows)
        slices.append((seen, rows[:, int((rows != 0).any(dim=0).byte().argmax()) : seen].contiguous()))
    return slices


def _in_slices(query: Tensor, key: Tensor, value: Tensor, slices: list[Slice], scale: float | None) -> Tensor:
    """Many scores are not kept for the backward pass, but made again."""
    if query.shape[2] * key.shape[2] <= KEPT_SCORES:
        return multiplied_attention(query, key, value, slices[0][1], scale)
    results = [
        checkpoint(multiplied_attention, asks, key[:, :, :seen], value[:, :, :seen], mask, scale, use_reentrant=False)
        for asks, (seen, mask) in zip(query.split(SLICE, dim=2), slices, strict=True)
    ]
    return torch.cat(results, dim=2)


@dataclass
class Block:
    """Neighbouring segments that one attention call serves."""

    segments: list[Segment]
    queries: int
    keys: set[int]

    @property
    def scores(self) -> int:
        return self.queries * len(self.keys)


class PackedAttention:
    """Queries are the row's fed tokens. Keys and values are all of its tokens, the known ones first."""

    def __init__(self, row: Row, device: torch.device):
        self.row, self.device = row, device
        self._masks: dict[int | None, list[Tensor | list[Slice] | None]] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        if query.is_cuda and value.dtype == torch.bfloat16 and key.shape == value.shape and self._has_flash:
            return self._flash(query.to(value.dtype), key.to(value.dtype), value, scale, window)
        dtype = value.dtype
        if window not in self._masks:
            masks = (self._mask(block, window, dtype) for block in self._blocks)
            self._masks[window] = [m if m is None or m.dtype == torch.float32 else _slices(m) for m in masks]
        queries = query.split([block.queries for block in self._blocks], dim=2)
        results = []
        with torch.autocast(query.device.type, enabled=False):
            for q, k, v, mask in zip(queries, self._seen(key), self._seen(value), self._masks[window], strict=True):
                if isinstance(mask, list):
                    result = _in_slices(q.to(dtype), k.to(dtype), v, mask, scale)
                else:  # a CPU's attention kernel is faster in fp32, and much faster backward
                    result = scaled_dot_product_attention(
                        q.float(), k.float(), v.float(), mask, is_causal=mask is None, scale=scale, enable_gqa=True
                    )
                results.append(result.transpose(1, 2).to(dtype))
        return torch.cat(results, dim=1)

    @cached_property
    def _blocks(self) -> list[Block]:
        blocks: list[Block] = []
        for segment in self.row.segments:
            block = Block([segment], segment.length, {*segment.before, *segment.places})
            if blocks:
                last = blocks[-1]
                both = Block([*last.segments, segment], last.queries + block.queries, last.keys | block.keys)
                if both.scores - last.scores - block.scores <= CALL_COST:
                    blocks[-1] = both
                    continue
            blocks.append(block)
        return blocks

    @cached_property
    def _key_places(self) -> Tensor | None:
        """Each block's keys, block after block; None where that is the row as it stands."""
        places = [place for block in self._blocks for place in sorted(block.keys)]
        return None if places == list(range(len(self.row.ids))) else torch.tensor(places, device=self.device)

    def _seen(self, keys: Tensor) -> tuple[Tensor, ...]:
        if self._key_places is not None:
            keys = keys.transpose(1, 2).index_select(1, self._key_places).transpose(1, 2)
        return keys.split([len(block.keys) for block in self._blocks], dim=2)

    def _mask(self, block: Block, window: int | None, dtype: torch.dtype) -> Tensor | None:
        """[queries, keys], added to the scores, in the type to compute in; None for the plain causal kernel."""
        if block.scores not in MULTIPLIED_SCORES or dtype != torch.bfloat16:
            dtype = torch.float32
            if len(block.segments) == 1 and not block.segments[0].before and block.queries <= (window or block.queries):
                return None
        keys = sorted(block.keys)
        on_path = [[place in path for place in keys] for path in ({*s.before, *s.places} for s in block.segments)]
        visible = torch.tensor(on_path).repeat_interleave(torch.tensor([s.length for s in block.segments]), dim=0)
        positions = torch.tensor([self.row.positions[place] for place in keys])
        distance = positions[-block.queries :, None] - positions
        visible &= (distance >= 0) & (distance < (window or len(keys)))
        return torch.where(visible, 0.0, -torch.inf).to(self.device, dtype)

    @cached_property
    def _has_flash(self) -> bool:
        return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability()[0] >= 8

    @cached_property
    def _flash_layout(self) -> tuple[Tensor, tuple[Tensor, Tensor, int, int]]:
        """The keys that each segment sees, in a row; and where each segment's queries and keys begin."""
        segments, device = self.row.segments, self.device
        seen = [[*part.before, *part.places] for part in segments]
        asks, sees = [part.length for part in segments], [len(places) for places in seen]
        starts = torch.tensor([[0, *accumulate(asks)], [0, *accumulate(sees)]], device=device).int()
        places = torch.tensor([place for part in seen for place in part], device=device)
        return places, (starts[0], starts[1], max(asks), max(sees))

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """One kernel for the row. Its causal mask lines up at the last key, so a segment sees all before it."""
        from torch.nn.attention.varlen import varlen_attn

        places, layout = self._flash_layout
        share = query.shape[1] // key.shape[1]
        key, value = (x[0].transpose(0, 1)[places].repeat_interleave(share, dim=1) for x in (key, value))
        reach = (window - 1 if window else -1, 0)
        result: Any = varlen_attn(query[0].transpose(0, 1), key, value, *layout, scale=scale, window_size=reach)
        return result[None]
