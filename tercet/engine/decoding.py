"""Next-token logits for a changing set of sequences, each in its own cache slot.

Slots 0 to n-1 are the live ones, so attention reads a view of the cache and never a copy.
"""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from tercet.engine.attention import PackedAttention
from tercet.engine.networks import Policy
from tercet.engine.packing import Group, pack

GROWTH = 32  # positions added to the cache at a time, at the least


class SlotDecoder:
    """The fast path: one packed prefill for new prompts, and one batched step for all live slots."""

    def __init__(self, policy: Policy):
        self.policy = policy
        self.lengths: list[int] = []
        self.cache: dict[tuple[int, int], Tensor] = {}  # (layer, key or value): [slots, kv_heads, positions, size]

    def start(self, prompts: list[list[int]]) -> Tensor:
        """Give each prompt the next slot, computing equal prompts once. Returns logits [prompts, vocabulary]."""
        logits: dict[tuple[int, ...], Tensor] = {}
        slots: dict[tuple[int, ...], list[int]] = {}
        for prompt in prompts:
            slots.setdefault(tuple(prompt), []).append(len(self.lengths))
            self.lengths.append(len(prompt))
        for groups in self.policy.in_pieces([Group(list(prompt), [[]]) for prompt in slots]):
            packed = pack(groups, self.policy.device)
            copies = [
                (slot, position, place)
                for group, segment in zip(groups, packed.segments, strict=True)
                for slot in slots[tuple(group.prompt)]
                for position, place in enumerate(segment.places)
            ]
            attend = partial(self._prefill, PackedAttention(packed), packed.ids.new_tensor(copies).T)
            states = self.policy.trunk(packed.ids[None], packed.positions[None], attend)
            last = self.policy.logits(states[0, [path[0] for path in packed.paths]])
            logits.update(zip((tuple(group.prompt) for group in groups), last, strict=True))
        return torch.stack([logits[tuple(prompt)] for prompt in prompts])

    def advance(self, tokens: list[int]) -> Tensor:
        """Feed one token to every slot. Returns logits [slots, vocabulary]."""
        ids, positions = torch.tensor([tokens, self.lengths], device=self.policy.device)
        self.lengths = [length + 1 for length in self.lengths]
        states = self.policy.trunk(ids[:, None], positions[:, None], partial(self._step, positions, {}))
        return self.policy.logits(states[:, 0])

    def keep(self, slots: list[int]) -> None:
        """Slot i takes over from slots[i]; the rest are freed."""
        moves = [(new, old) for new, old in enumerate(slots) if new != old]
        self.lengths = [self.lengths[old] for old in slots]
        if moves:
            new, old = torch.tensor(moves, device=self.policy.device).T
            used = max(self.lengths[slot] for slot, _ in moves)
            for stored in self.cache.values():
                stored[:, :, :used].index_copy_(0, new, stored[:, :, :used].index_select(0, old))
        if not slots:
            self.cache.clear()

    def _room(self, name: tuple[int, int], like: Tensor) -> Tensor:
        """The cache for one layer's keys or values, grown to hold the live slots."""
        stored = self.cache.get(name)
        if stored is None:
            stored = like.new_zeros(0, like.shape[1], 0, like.shape[3], dtype=self.policy.dtype)
        slots, longest = len(self.lengths), max(self.lengths)
        if slots > stored.shape[0] or longest > stored.shape[2]:
            # Negative padding trims, so room that a finished sequence needed is given back.
            positions = longest + max(GROWTH, longest // 4)
            stored = pad(stored, (0, 0, 0, positions - stored.shape[2], 0, 0, 0, slots - stored.shape[0]))
            self.cache[name] = stored
        return stored

    def _prefill(self, attention: PackedAttention, copies: Tensor, layer: int, query: Tensor, *rest: Any) -> Tensor:
        slots, positions, places = copies
        for index, new in enumerate(rest[:2]):
            stored = self._room((layer, index), new)
            stored[slots, :, positions] = new[0].transpose(0, 1)[places].to(stored.dtype)
        return attention(layer, query, *rest)

    def _step(
        self,
        positions: Tensor,
        masks: dict[int | None, Tensor],
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        slots, longest = len(self.lengths), max(self.lengths)
        if window not in masks:
            distance = positions[:, None, None, None] - torch.arange(longest, device=positions.device)
            visible = (distance >= 0) & (distance < (window or longest))
            masks[window] = torch.where(visible, 0.0, -torch.inf).to(self.policy.dtype)
        seen = []
        for index, new in enumerate((key, value)):
            stored = self._room((layer, index), new)[:slots, :, :longest]
            seen.append(stored.scatter_(2, positions.view(-1, 1, 1, 1).expand_as(new), new.to(stored.dtype)))
        # Heads that share keys pose as a run of queries, so the keys are read once.
        grouped = query.reshape(slots, key.shape[1], -1, query.shape[3]).to(self.policy.dtype)
        result = scaled_dot_product_attention(grouped, seen[0], seen[1], masks[window], scale=scale)
        return result.reshape(slots, 1, query.shape[1], -1)


class PlainDecoder:
    """For models that cannot be packed: one sequence at a time, with the model's own cache or state."""

    STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")

    def __init__(self, policy: Policy):
        self.policy = policy
        self.slots: list[tuple[list[int], dict[str, Any]]] = []
        self.accepts = inspect.signature(policy.model.forward).parameters

    def start(self, prompts: list[list[int]]) -> Tensor:
        self.slots += [(list(prompt), {}) for prompt in prompts]
        return torch.stack([self._run(*slot) for slot in self.slots[-len(prompts) :]])

    def advance(self, tokens: list[int]) -> Tensor:
        for (ids, _), token in zip(self.slots, tokens, strict=True):
            ids.append(token)
        return torch.stack([self._run(*slot) for slot in self.slots])

    def keep(self, slots: list[int]) -> None:
        self.slots = [self.slots[old] for old in slots]

    def _run(self, ids: list[int], state: dict[str, Any]) -> Tensor:
        known = len(ids) - 1 if state else 0
        inputs = {"input_ids": torch.tensor([ids[known:]], device=self.policy.device)}
        if "position_ids" in self.accepts:
            inputs["position_ids"] = torch.arange(known, len(ids), device=self.policy.device)[None]
        output = self.policy.model(**inputs, **state, use_cache=True)
        state.update({name: value for name, value in output.items() if name in self.STATE_NAMES})
        return output.logits[0, -1].clone()
