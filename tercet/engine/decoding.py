"""Next-token logits for a changing set of sequences, each in its own cache slot.

Slots 0 to n-1 are the live ones, so attention reads a view of the cache and never a copy.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from tercet.engine import hardware
from tercet.engine.attention import PackedAttention, multiplied_attention
from tercet.engine.networks import Policy
from tercet.engine.packing import Row, micro_batches, shared_length

MANY_KEYS = 800  # from here on, two batched multiplies take a CPU half the time of its attention kernel
GROWTH = 16  # positions added to the cache at a time, at the least
REMEMBERED = 32  # sequences kept for later prompts, at the most

Cache = dict[tuple[int, int], Tensor]  # by (layer, key or value)


class Decoder:
    def __init__(self, policy: Policy):
        self.policy = policy

    def start(self, prompts: list[list[int]]) -> Tensor:
        """Give each prompt the next slot. Returns logits [prompts, vocabulary]."""
        raise NotImplementedError

    def advance(self, tokens: list[int]) -> Tensor:
        """Feed one token to every slot. Returns logits [slots, vocabulary]."""
        raise NotImplementedError

    def keep(self, slots: list[int]) -> None:
        """Slot i takes over from slots[i]; the rest are freed."""
        raise NotImplementedError

    def remember(self, slot: int) -> None:
        """A hint that later prompts may begin as this slot's sequence does."""


class SlotDecoder(Decoder):
    """The fast path: one packed prefill for new prompts, and one batched step for all live slots."""

    def __init__(self, policy: Policy, remembered_tokens: int):
        super().__init__(policy)
        self.sequences: list[list[int]] = []
        self.cache: Cache = {}  # [slots, kv_heads, positions, size]
        self.longest = 0
        self.memory: list[tuple[list[int], Cache]] = []  # oldest first; [kv_heads, positions, size]
        self.remembered_tokens = remembered_tokens

    def start(self, prompts: list[list[int]]) -> Tensor:
        first = len(self.sequences)
        self._hold([*self.sequences, *map(list, prompts)])

        def new_tokens(slot: int) -> int:
            earlier = self.sequences[slot - 1] if slot > first else []
            return max(1, len(self.sequences[slot]) - shared_length(earlier, self.sequences[slot]))

        logits = []
        budget = hardware.micro_batch_tokens(self.policy.dtype)
        for slots in micro_batches(range(first, len(self.sequences)), new_tokens, budget):
            if slots[0] > first:
                self.remember(slots[0] - 1)
            logits.append(self._start(slice(slots[0], slots[-1] + 1)))
        return torch.cat(logits)

    def advance(self, tokens: list[int]) -> Tensor:
        positions = list(map(len, self.sequences))
        for sequence, token in zip(self.sequences, tokens, strict=True):
            sequence.append(token)
        self.longest += 1
        for name, stored in self.cache.items():
            self._room(name, stored)
        return self._feed(tokens, positions)

    def keep(self, slots: list[int]) -> None:
        moves = [(new, old) for new, old in enumerate(slots) if new != old]
        self._hold([self.sequences[old] for old in slots])
        if moves:
            new, old = torch.tensor(moves, device=self.policy.device).T
            used = max(len(self.sequences[slot]) for slot, _ in moves)
            for stored in self.cache.values():
                stored[:, :, :used].index_copy_(0, new, stored[:, :, :used].index_select(0, old))
        if not slots:
            self.cache.clear()

    def remember(self, slot: int) -> None:
        ids = list(self.sequences[slot])
        self.memory = [(old, cache) for old, cache in self.memory[1 - REMEMBERED :] if old != ids[: len(old)]]
        self.memory.append((ids, {name: stored[slot, :, : len(ids)].clone() for name, stored in self.cache.items()}))
        while len(self.memory) > 1 and sum(len(old) for old, _ in self.memory) > self.remembered_tokens:
            del self.memory[0]

    def _hold(self, sequences: list[list[int]]) -> None:
        self.sequences, self.longest = sequences, max(map(len, sequences), default=0)

    def _recall(self, prompts: list[list[int]]) -> tuple[Row, list[tuple[Cache, slice]]]:
        """A row that starts with the remembered beginnings of the prompts, and where their keys and values are."""
        lengths = [0] * len(self.memory)
        for prompt in prompts if self.memory else ():
            length, best = max((shared_length(ids, prompt), index) for index, (ids, _) in enumerate(self.memory))
            lengths[best] = max(lengths[best], length)
        row, parts = Row(), []
        for (ids, cache), length in zip(self.memory, lengths, strict=True):
            if length:
                held = len(row.ids)
                row.add(ids[:length])
                parts.append((cache, slice(length - (len(row.ids) - held), length)))
        row.mark_known()
        return row, parts

    def _start(self, slots: slice) -> Tensor:
        prompts, device = self.sequences[slots], self.policy.device
        row, recalled = self._recall(prompts)
        paths = [row.add(prompt) for prompt in prompts]
        longest = max(map(len, paths))
        places = torch.tensor([path + [0] * (longest - len(path)) for path in paths], device=device).flatten()
        attention, is_one_path = PackedAttention(row, device), paths == [list(range(len(row.ids)))]

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            seen = []
            for index, new in enumerate((key, value)):
                stored = self._room((layer, index), new)
                known = [cache[layer, index][:, part] for cache, part in recalled]
                whole = torch.cat([*known, new[0].to(stored.dtype)], dim=1)  # [kv_heads, places, size]
                copies = whole if is_one_path else whole.index_select(1, places)
                stored[slots, :, :longest] = copies.unflatten(1, (-1, longest)).transpose(0, 1)
                seen.append(whole[None])
            return attention(layer, query, seen[0], seen[1], scale, window)

        ids, positions = row.inputs(device)
        states = self.policy.trunk(ids, positions, attend)
        return self.policy.logits(states[0, [path[-1] - row.known for path in paths]])

    def _room(self, name: tuple[int, int], like: Tensor) -> Tensor:
        """The cache for one layer's keys or values, grown to hold the live slots."""
        stored = self.cache.get(name)
        if stored is None:
            stored = like.new_zeros(0, like.shape[1], 0, like.shape[3], dtype=self.policy.dtype)
        slots, longest = len(self.sequences), self.longest
        if slots > stored.shape[0] or longest > stored.shape[2]:
            stored = self.cache[name] = self._resized(stored, slots, longest + max(GROWTH, longest // 8))
        return stored

    def _resized(self, stored: Tensor, slots: int, positions: int) -> Tensor:
        # Negative padding trims, so room that a finished sequence needed is given back.
        return pad(stored, (0, 0, 0, positions - stored.shape[2], 0, 0, 0, slots - stored.shape[0]))

    def _feed(self, tokens: list[int], positions: list[int]) -> Tensor:
        return self._next_logits(*torch.tensor([tokens, range(len(tokens)), positions], device=self.policy.device))

    def _next_logits(self, ids: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        states = self.policy.trunk(ids[:, None], positions[:, None], partial(self._step, rows, positions, {}))
        return self.policy.logits(states[:, 0])

    def _step(
        self,
        rows: Tensor,
        positions: Tensor,
        masks: dict[int | None, Tensor],
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        slots, dtype = len(rows), self.policy.dtype
        keys, values = self.cache[layer, 0][:slots], self.cache[layer, 1][:slots]
        # Not scatter_, which in bf16 copies the whole cache.
        keys[rows, :, positions], values[rows, :, positions] = key[:, :, 0].to(dtype), value[:, :, 0].to(dtype)
        if window not in masks:
            distance = positions.view(-1, 1, 1, 1) - torch.arange(keys.shape[2], device=positions.device)
            visible = (distance >= 0) & (distance < (window or keys.shape[2]))
            masks[window] = torch.where(visible, 0.0, -torch.inf).to(dtype)
        # Heads that share keys pose as a run of queries, so the keys are read once.
        grouped = query.reshape(slots, key.shape[1], -1, query.shape[3]).to(dtype)
        if grouped.is_cpu and slots * keys.shape[2] >= MANY_KEYS:
            result = multiplied_attention(grouped, keys, values, masks[window], scale)
        else:
            result = scaled_dot_product_attention(grouped, keys, values, masks[window], scale=scale)
        return result.reshape(slots, 1, query.shape[1], -1)
