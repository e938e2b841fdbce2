"""The two networks of RLHF, around stock transformers decoders: a policy and a scorer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import dropwhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint

from tercet.engine import hardware, linear, shards
from tercet.engine.attention import IMPLEMENTATION, Attend, PackedAttention
from tercet.engine.packing import Group, micro_batches, pack
from tercet.engine.renderer import Renderer
from tercet.messages import say

CPU_CHUNK_LOGITS = 2**23  # of the vocabulary head, computed at once
GPU_CHUNK_LOGITS = 2**27


class Network(nn.Module):
    """Always in eval mode: dropout would make PPO's probability ratio differ from 1 before any update."""

    def __init__(self, model: Any, tokenizer: Any, dtype: torch.dtype):
        super().__init__()
        hardware.tune_cpu_memory()
        self.model, self.tokenizer = model.eval(), tokenizer
        self.dtype = dtype
        self.device = model.device
        self.adapter: Any = None  # peft's view of the model, once it has LoRA layers
        self.packs = False
        self.by_layer = shards.is_by_layer(model)
        self.heads: list[str] = []  # modules that are trained whole beside an adapter, if peft does not know them

    @property
    def offset(self) -> float:
        """What a reward model adds to its scores."""
        return getattr(self.model.config, "reward_offset", 0.0)

    @property
    def can_freeze(self) -> bool:
        """Whether its layers may be replaced by faster snapshots, which hold whole weights."""
        return self.packs and not self.by_layer

    def autocast(self, cache: bool = True) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=cache)

    def frozen(self) -> AbstractContextManager[None]:
        """Faster layers, for a stretch in which no weight changes and no gradient is taken."""
        return linear.frozen(self.model, self.dtype) if self.can_freeze else nullcontext()


class PackedNetwork(Network):
    def __init__(self, model: Any, renderer: Renderer, dtype: torch.dtype):
        super().__init__(model, renderer.tokenizer, dtype)
        self.renderer = renderer
        self.packs = not renderer.has_encoder and self._try_packing()
        if not self.packs and not renderer.has_encoder:
            say(f"this {model.config.model_type} model cannot be packed; it takes the plain, slower path")

    def trunk(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Hidden states [rows, tokens, width], with `attend` in place of the model's attention."""
        output = self.model.base_model(input_ids=ids, position_ids=positions, use_cache=False, attend=attend)
        return output.last_hidden_state

    def packed_states(self, groups: Sequence[Group]) -> tuple[Tensor, list[list[int]]]:
        """Hidden states [tokens, width], and each reply's path through them."""
        row, paths = pack(groups)
        ids, positions = row.inputs(self.device)
        return self.trunk(ids, positions, PackedAttention(row, self.device))[0], paths

    def sequences(self, groups: Sequence[Group]) -> Iterator[tuple[Group, list[int], Tensor]]:
        """For the plain path: each reply after its prompt, as ids [1, tokens]."""
        for group in groups:
            for reply in group.replies:
                yield group, reply, torch.tensor([group.prompt + reply], device=self.device)

    def in_pieces(self, groups: Sequence[Group]) -> Iterable[list[Group]]:
        return micro_batches(groups, lambda group: group.tokens, hardware.micro_batch_tokens(self.dtype))

    def _probe(self, states: Tensor) -> Tensor:
        return states

    def _plain_probe(self, ids: Tensor) -> Tensor:
        return self.model.base_model(input_ids=ids, use_cache=False).last_hidden_state

    @torch.no_grad()
    def _try_packing(self) -> bool:
        """Switch to packed attention if the model's config allows it and a trial gives the plain results."""
        config = self.model.config
        kinds = set(getattr(config, "layer_types", None) or ())
        if (
            not self.model._supports_attention_backend
            or getattr(self.model, "_is_stateful", False)
            or not kinds <= {"full_attention", "sliding_attention"}
            or "longrope" in str(getattr(config, "rope_parameters", ""))  # it depends on the row's length
        ):
            return False
        ids = self.renderer.text_ids("One two three four five six seven eight nine.")
        group = Group(ids[:3], [ids[:2:-1][:5], ids[3:8]])
        original = config._attn_implementation
        with self.autocast():
            plain = self._plain_probe(torch.tensor([group.prompt + group.replies[1]], device=self.device))
            try:
                config._attn_implementation = IMPLEMENTATION
                with nullcontext() if self.by_layer else linear.frozen(self.model, self.dtype):
                    states, paths = self.packed_states([group])
                    fast, expected = self._probe(states[paths[1]]).float(), plain[0, 2:].float()
                tolerance = 1e-3 if self.dtype == torch.float32 else 0.1
                if (fast - expected).norm() <= tolerance * expected.norm():
                    return True
            except (RuntimeError, TypeError, AttributeError):
                pass  # the model uses its layers in a way that the fast path does not provide
        config._attn_implementation = original
        return False


class TokenOutputs(NamedTuple):
    """One entry for each trained reply token, reply after reply."""

    log_probs: Tensor
    entropy: Tensor  # zeros unless asked for
    values: Tensor  # zeros without a value function


def token_log_probs(logits: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
    """[2, tokens]: the log-probability of each target, and the entropy there."""
    logits = logits.float()
    log_probs = (logits if temperature == 1 else logits / temperature).log_softmax(dim=-1)
    chosen = log_probs.gather(-1, targets[:, None])[:, 0]
    spread = -(log_probs.exp() * log_probs).sum(dim=-1).detach() if entropy else torch.zeros_like(chosen)
    return torch.stack([chosen, spread])


def _with_slope(head: Callable[[Tensor, Tensor], Tensor], states: Tensor, targets: Tensor) -> Tensor:
    """A frozen head's results, keeping each log-probability's gradient [tokens, width] in place of its logits."""
    free = states.detach().requires_grad_()
    log_probs, spread = head(free, targets)
    [slope] = torch.autograd.grad(log_probs.sum(), free)
    zeros_with_that_slope = ((states - states.detach()).float() * slope).sum(dim=-1)
    return torch.stack([log_probs.detach() + zeros_with_that_slope, spread.detach()])


class Policy(PackedNetwork):
    """A language model, and for PPO a value function: a head on the same trunk, or a critic of its own."""

    mean_logit = 0.0  # in the trial at loading

    def __init__(self, model: Any, renderer: Renderer, dtype: torch.dtype):
        super().__init__(model, renderer, dtype)
        self.value_head: nn.Linear | None = None
        self.critic: Scorer | None = None

    def add_value_head(self) -> None:
        self.value_head = nn.Linear(self.model.get_output_embeddings().weight.shape[1], 1, device=self.device)
        for parameter in self.value_head.parameters():
            nn.init.zeros_(parameter)

    def logits(self, states: Tensor) -> Tensor:
        return self.model.get_output_embeddings()(states)

    def forward(
        self, groups: Sequence[Group], temperature: float = 1.0, entropy: bool = False, values: bool = True
    ) -> TokenOutputs:
        with self.autocast():
            states, pieces = (self._packed if self.packs else self._plain)(groups, temperature, entropy)
        log_probs, spread = torch.cat(pieces, dim=1)
        if values and self.critic is not None:
            return TokenOutputs(log_probs, spread, self.critic.values(groups))
        if self.value_head is None:
            return TokenOutputs(log_probs, spread, torch.zeros_like(spread))
        # At a fixed length, so that a step of the head moves the value about as far in any model.
        return TokenOutputs(log_probs, spread, self.value_head(16 * normalize(states.float()))[:, 0])

    @torch.no_grad()
    def infer(self, groups: Sequence[Group], temperature: float = 1.0, **wanted: bool) -> TokenOutputs:
        pieces = [self(piece, temperature, **wanted) for piece in self.in_pieces(groups)]
        return TokenOutputs(*map(torch.cat, zip(*pieces, strict=True)))

    def _packed(self, groups: Sequence[Group], *options: Any) -> tuple[Tensor, list[Tensor]]:
        states, paths = self.packed_states([group.fed() for group in groups])
        replies = [(group, reply) for group in groups for reply in group.replies]
        trained = [
            (path[place], reply[place])
            for (group, reply), path in zip(replies, paths, strict=True)
            for place in group.trained(reply)
        ]
        places, targets = torch.tensor(trained, device=self.device).T
        states = states.index_select(0, places)

        def head(states: Tensor, targets: Tensor) -> Tensor:
            return token_log_probs(self.logits(states), targets, *options)

        # Each chunk's logits are dropped at once. A head that is trained computes them again in the backward pass.
        is_trained = any(weight.requires_grad for weight in self.model.get_output_embeddings().parameters())
        apply = _with_slope if states.requires_grad and not is_trained else partial(checkpoint, use_reentrant=False)
        budget = GPU_CHUNK_LOGITS if states.is_cuda else CPU_CHUNK_LOGITS
        size = max(64, budget // self.model.config.get_text_config().vocab_size)
        chunks = zip(states.split(size), targets.split(size), strict=True)
        return states, [apply(head, *chunk) for chunk in chunks]

    def _plain(self, groups: Sequence[Group], *options: Any) -> tuple[Tensor, list[Tensor]]:
        states, pieces = [], []
        for group, reply, ids in self.sequences(groups):
            output = self.model(input_ids=ids, use_cache=False, output_hidden_states=True)
            places = torch.tensor(group.trained(reply), device=self.device) + len(group.prompt) - 1
            states.append(output.hidden_states[-1][0, places])
            pieces.append(token_log_probs(output.logits[0, places], ids[0, places + 1], *options))
        return torch.cat(states), pieces

    def _probe(self, states: Tensor) -> Tensor:
        return self.logits(states)

    def _plain_probe(self, ids: Tensor) -> Tensor:
        logits = self.model(input_ids=ids, use_cache=False).logits
        self.mean_logit = float(logits.float().mean())
        return logits


class Scorer(PackedNetwork):
    """A reward model: one number for each reply, read at its last token."""

    padding: int | None = None  # a token that is passed over, where the model was trained so

    def forward(self, groups: Sequence[Group]) -> Tensor:
        if self.padding is not None:
            groups = [Group(group.prompt, list(map(self._unpadded, group.replies))) for group in groups]
        with self.autocast():
            if self.packs:
                states, paths = self.packed_states(groups)
                last = states[[path[-1] for path in paths]]
            else:
                last = torch.stack([self._plain_probe(ids)[0, -1] for _, _, ids in self.sequences(groups)])
        return self.model.score(last.float())[:, 0]  # in fp32, or close scores would round to ties

    def _unpadded(self, reply: list[int]) -> list[int]:
        return [*dropwhile(lambda token: token == self.padding, reversed(reply))][::-1]

    def values(self, groups: Sequence[Group]) -> Tensor:
        """As a critic: the score before each reply token, reply after reply."""
        fed = [group.fed() for group in groups]
        with self.autocast():
            if self.packs:
                states, paths = self.packed_states(fed)
                states = states[[place for path in paths for place in path]]
            else:
                each = (self._plain_probe(ids)[0, len(group.prompt) - 1 :] for group, _, ids in self.sequences(fed))
                states = torch.cat(list(each))
        return self.model.score(states.float())[:, 0] + self.offset

    @torch.no_grad()
    def infer(self, groups: Sequence[Group]) -> list[list[float]]:
        scores = iter(torch.cat([self(piece) for piece in self.in_pieces(groups)]).tolist())
        return [[next(scores) + self.offset for _ in group.replies] for group in groups]
