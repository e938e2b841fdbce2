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
from transformers import AttentionInterface

from tercet.engine.packing import Packed, Segment

IMPLEMENTATION = "tercet"
BLOCK_TOKENS = 80  # short sequences share a masked call up to this size, since a call has a fixed cost
FAMILY_TOKENS = 256  # past this, one call for a prompt and all its replies would mostly compute masked scores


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


@dataclass
class Block:
    """Neighbouring segments that one attention call serves."""

    segments: list[Segment]
    prompt_block: int | None = None  # for a long reply on its own: the block that is its prompt

    @property
    def length(self) -> int:
        return sum(segment.length for segment in self.segments)


class PackedAttention:
    def __init__(self, packed: Packed):
        self.packed = packed
        self._masks: dict[int | None, list[Tensor | None]] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        if query.is_cuda and value.dtype == torch.bfloat16 and key.shape == value.shape and self._has_flash:
            return self._flash(query.to(value.dtype), key.to(value.dtype), value, scale, window)
        if window not in self._masks:
            self._masks[window] = [self._mask(block, window) for block in self._blocks]
        lengths = [block.length for block in self._blocks]
        # On a CPU, attention's backward pass is much faster in fp32.
        queries, keys, values = (tensor.float().split(lengths, dim=2) for tensor in (query, key, value))
        results = []
        with torch.autocast(query.device.type, enabled=False):
            for block, mask, q, k, v in zip(self._blocks, self._masks[window], queries, keys, values, strict=True):
                if block.prompt_block is not None:
                    k = torch.cat([keys[block.prompt_block], k], dim=2)
                    v = torch.cat([values[block.prompt_block], v], dim=2)
                result = scaled_dot_product_attention(
                    q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
                )
                results.append(result.transpose(1, 2))
        return torch.cat(results, dim=1).to(value.dtype)

    @cached_property
    def _blocks(self) -> list[Block]:
        families: list[Block] = []  # each a prompt with its replies
        for segment in self.packed.segments:
            if segment.prompt is None:
                families.append(Block([]))
            families[-1].segments.append(segment)
        blocks: list[Block] = []
        has_room = False
        for family in families:
            if family.length > FAMILY_TOKENS:
                prompt, *replies = family.segments
                blocks += [Block([prompt]), *(Block([reply], len(blocks)) for reply in replies)]
            elif has_room and blocks[-1].length + family.length <= BLOCK_TOKENS:
                blocks[-1].segments += family.segments
            else:
                blocks.append(family)
            has_room = family.length <= FAMILY_TOKENS
        return blocks

    def _mask(self, block: Block, window: int | None) -> Tensor | None:
        """[queries, keys], added to the scores; None where plain causal attention is right."""
        seen = block.segments
        if block.prompt_block is not None:
            seen = self._blocks[block.prompt_block].segments + seen
        if len(seen) == 1 and (not window or block.length <= window):
            return None
        rows = [(place, part.start, (part.prompt or part).start) for part in seen for place in part.places]
        place, segment, prompt = torch.tensor(rows, device=self.packed.ids.device).T
        position = self.packed.positions[place]
        asks = slice(-block.length, None)
        distance = position[asks, None] - position
        visible = (distance >= 0) & ((segment[asks, None] == segment) | (prompt[asks, None] == segment))
        return torch.where(visible & (distance < window) if window else visible, 0.0, -torch.inf)

    @cached_property
    def _has_flash(self) -> bool:
        return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability()[0] >= 8

    @cached_property
    def _flash_layout(self) -> tuple[Tensor, tuple[Tensor, Tensor, int, int]]:
        """The keys that each segment sees, in a row; and where each segment's queries and keys begin."""
        segments = self.packed.segments
        seen = [[*(part.prompt.places if part.prompt else ()), *part.places] for part in segments]
        asks, sees = [part.length for part in segments], [len(places) for places in seen]
        device = self.packed.ids.device
        starts = torch.tensor([[0, *accumulate(asks)], [0, *accumulate(sees)]], device=device).int()
        places = torch.tensor([place for part in seen for place in part], device=device)
        return places, (starts[0], starts[1], max(asks), max(sees))

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """One kernel for the row. Its causal mask lines up at the last key, so a reply sees its whole prompt."""
        from torch.nn.attention.varlen import varlen_attn

        places, layout = self._flash_layout
        share = query.shape[1] // key.shape[1]
        key, value = (x[0].transpose(0, 1)[places].repeat_interleave(share, dim=1) for x in (key, value))
        reach = (window - 1 if window else -1, 0)
        result: Any = varlen_attn(query[0].transpose(0, 1), key, value, *layout, scale=scale, window_size=reach)
        return result[None]
