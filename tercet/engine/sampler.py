"""The one sampler. Requests are added, stepped and cancelled, each with its own settings and seed.

It never reads the checkpoint's generation settings: a filter there would make PPO's samples differ from its policy.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from random import Random

import torch
from torch import Tensor

from tercet.engine import faults, hardware
from tercet.engine.decoding import Decoder, SlotDecoder
from tercet.engine.graphs import GraphDecoder
from tercet.engine.networks import Policy
from tercet.engine.plain_decoding import EncoderDecoder, PlainDecoder

CPU_SLOTS = 128
GPU_SLOTS = 512


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    seed: int | str = 0
    top_p: float = 1.0  # draw only from the likeliest tokens that together have this probability
    until: Callable[[list[int]], bool] | None = None  # ends the reply early, when true of its tokens
    remember: bool = False  # keep its keys and values, for a later prompt that continues it
    tokens: list[int] = field(default_factory=list)  # the reply so far, with its stop token once it has one
    stopped: bool = False  # the model ended the reply itself
    done: bool = False
    error: Exception | None = None  # why a worker gave it up

    def __post_init__(self) -> None:
        self.random = Random(self.seed)


def nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    ordered = probabilities.sort(descending=True).values
    least = ordered[(ordered.cumsum(dim=0) < top_p).sum().clamp(max=len(ordered) - 1)]
    return probabilities * (probabilities >= least)


def choose(logits: Tensor, requests: list[Request]) -> list[int]:
    """A token for each row. Each request draws its own number, so its reply ignores the rest of the batch."""
    if not any(request.temperature for request in requests):
        return logits.float().max(dim=-1).indices.tolist()
    drawn = [(request.temperature, 1 - request.random.random()) for request in requests]
    temperature, draw = torch.tensor(drawn, device=logits.device).split(1, dim=1)
    probabilities = (logits / temperature.clamp(min=1e-6)).softmax(dim=-1)
    for row, request in enumerate(requests):
        if request.top_p < 1:
            probabilities[row] = nucleus(probabilities[row], request.top_p)
    cumulative = probabilities.cumsum_(dim=-1)
    tokens = torch.searchsorted(cumulative, draw * cumulative[:, -1:])[:, 0]
    if not all(request.temperature for request in requests):
        tokens = torch.where(temperature[:, 0] > 0, tokens, logits.argmax(dim=-1))
    if -1 in (chosen := tokens.masked_fill(cumulative[:, -1].isnan(), -1).tolist()):
        raise faults.not_finite("the model's probabilities are")
    return chosen


class Sampler:
    def __init__(self, policy: Policy):
        self.policy = policy
        self.waiting: deque[Request] = deque()
        self.live: list[Request] = []  # in slot order
        self.slots = (GPU_SLOTS if policy.device.type == "cuda" else CPU_SLOTS) if policy.packs else 8
        if policy.renderer.has_encoder:
            self.slots = 32
        config = policy.model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        width = (getattr(config, "num_key_value_heads", None) or heads) * config.hidden_size // heads
        budget = hardware.cache_bytes(weights=12 * config.num_hidden_layers * config.hidden_size**2)
        self.cache_tokens = budget // (2 * config.num_hidden_layers * width * policy.dtype.itemsize)
        self.decoder = self._new_decoder()

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        request.done = True

    def reset(self) -> None:
        """Forget every request, as after a step that raised."""
        self.waiting, self.live, self.decoder = deque(), [], self._new_decoder()

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Extend some requests by one token, and return those."""
        self._drop_finished()
        new = self._admit()
        if not new and not self.live:
            return []
        with self.policy.autocast():
            if new:
                logits = self.decoder.start([request.prompt for request in new])
            else:
                logits = self.decoder.advance([request.tokens[-1] for request in self.live])
        self.live += new
        if new and self.waiting:  # the next prompts often begin as this one does
            self.decoder.remember(len(self.live) - 1)
        extended = new or list(self.live)
        for request, token in zip(extended, choose(logits, extended), strict=True):
            request.tokens.append(token)
            request.stopped = token in self.policy.renderer.stop_ids
            is_full = len(request.tokens) >= request.max_new_tokens
            if request.stopped or is_full or (request.until and request.until(request.tokens)):
                request.done = True
        return extended

    def complete(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yield each request once it is done, in order. Only a few are read ahead."""
        unread = iter(requests)
        pending: deque[Request] = deque()
        while True:
            while len(self.waiting) < self.slots and (request := next(unread, None)):
                self.add(request)
                pending.append(request)
            if not pending:
                return
            self.step()
            while pending and pending[0].done:
                yield pending.popleft()

    def _new_decoder(self) -> Decoder:
        if self.policy.packs:
            kind = GraphDecoder if self.policy.device.type == "cuda" and not self.policy.by_layer else SlotDecoder
            return kind(self.policy, remembered_tokens=self.cache_tokens)
        return EncoderDecoder(self.policy) if self.policy.renderer.has_encoder else PlainDecoder(self.policy)

    def _drop_finished(self) -> None:
        done = [request.done for request in self.live]  # read once, since another thread may cancel
        going = [slot for slot, is_done in enumerate(done) if not is_done]
        if len(going) < len(self.live):
            for slot, request in enumerate(self.live):
                if done[slot] and request.remember:
                    self.decoder.remember(slot)
            # The last slots fill the gaps, so few rows of the cache move.
            last = [slot for slot in going if slot >= len(going)]
            order = [last.pop() if done[slot] else slot for slot in range(len(going))]
            self.decoder.keep(order)
            self.live = [self.live[slot] for slot in order]

    def _admit(self) -> list[Request]:
        while self.waiting and self.waiting[0].done:
            self.waiting.popleft()
        if self.live and self.policy.renderer.has_encoder:
            return []
        longest = max((len(request.prompt) + request.max_new_tokens for request in self.live), default=0)
        count = 0
        for request in self.waiting:
            longest = max(longest, len(request.prompt) + request.max_new_tokens)
            rows = len(self.live) + count + 1
            if rows > 1 and (rows > self.slots or rows * longest > self.cache_tokens):
                break
            count += 1
        if count < min(len(self.waiting), len(self.live) // 3):  # a prefill is worth a pass only for several
            return []
        admitted = [self.waiting.popleft() for _ in range(count)]
        return admitted[:1] + [request for request in admitted[1:] if not request.done]
