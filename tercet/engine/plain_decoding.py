"""Decoders for the models that cannot be packed. They use the model's own cache, and share nothing."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tercet.engine.decoding import Decoder
from tercet.engine.networks import Policy


def _state(output: Any) -> dict[str, Any]:
    """What a model wants back on its next call, whose name differs between models and versions."""
    names = ("cache", "past_key_values", "cache_params", "state")
    return {name: value for name, value in output.items() if name in names}


class PlainDecoder(Decoder):
    """One sequence at a time."""

    def __init__(self, policy: Policy):
        super().__init__(policy)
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
        state.update(_state(output))
        return output.logits[0, -1].clone()


class EncoderDecoder(Decoder):
    """For T5 and its kind: a padded batch, which new prompts cannot join."""

    def start(self, prompts: list[list[int]]) -> Tensor:
        model, device = self.policy.model, self.policy.device
        ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True, padding_value=-1).to(device)
        self.mask = ids >= 0
        self.state: dict[str, Any] = {}
        self.encoded = model.get_encoder()(input_ids=ids.clamp(min=0), attention_mask=self.mask).last_hidden_state
        return self.advance([model.generation_config.decoder_start_token_id] * len(prompts))

    def advance(self, tokens: list[int]) -> Tensor:
        output = self.policy.model(
            encoder_outputs=(self.encoded,),
            attention_mask=self.mask,
            decoder_input_ids=torch.tensor(tokens, device=self.policy.device)[:, None],
            **self.state,
            use_cache=True,
        )
        self.state = _state(output)
        return output.logits[:, -1]

    def keep(self, slots: list[int]) -> None:
        rows = torch.tensor(slots, dtype=torch.long, device=self.policy.device)
        self.encoded, self.mask = self.encoded[rows], self.mask[rows]
        for cache in self.state.values():
            cache.reorder_cache(rows)
