"""Sample replies from the policy, score them, and work out what each token earned."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from tercet.data.checks import words
from tercet.data.records import Prompt
from tercet.engine import processes
from tercet.engine.loop import Metrics
from tercet.engine.networks import Policy
from tercet.engine.packing import Group
from tercet.engine.replies import RenderedPrompt, Reply
from tercet.engine.rewards import Mixture
from tercet.engine.sampler import Request, Sampler
from tercet.evaluation import following, quality
from tercet.ppo import losses
from tercet.settings import PPOSettings


class Episodes(NamedTuple):
    """The episodes of several prompts. Lists have an entry per reply, and tensors one per reply token."""

    groups: list[Group]  # one per prompt
    texts: list[str]
    stopped: list[bool]
    scores: list[float]
    log_probs: Tensor
    reference_log_probs: Tensor
    values: Tensor
    entropy: Tensor
    parts: Sequence[dict[str, float]] = ()  # of each score, unweighted
    prompts: Sequence[Prompt] = ()

    @property
    def lengths(self) -> list[int]:
        return [len(reply) for group in self.groups for reply in group.replies]

    def metrics(self) -> Metrics:
        texts = iter(self.texts)
        by_prompt = [[*islice(texts, len(group.replies))] for group in self.groups]
        compared = by_prompt if len(by_prompt[0]) > 1 else [self.texts]
        one_each = {tuple(group.prompt): texts[0] for group, texts in zip(self.groups, by_prompt, strict=True)}
        names = self.parts[0] if self.parts and len(self.parts[0]) > 1 else {}
        replies = map(Reply, self.texts, self.lengths, self.stopped)
        checked = following.summarise(list(map(following.judge, self.prompts, replies)))
        return {
            "reward": fmean(self.scores),
            **{f"reward/{name}": fmean(parts[name] for parts in self.parts) for name in names},
            "kl": float((self.log_probs - self.reference_log_probs).sum()) / len(self.texts),  # nats per reply
            "entropy": float(self.entropy.mean()),
            "length": fmean(self.lengths),
            "stop_rate": fmean(self.stopped),
            "empty_share": fmean(not words(text) for text in self.texts),
            "echo_share": fmean(map(quality.is_echo, self.prompts, self.texts)),
            "repetition": fmean(quality.repetition(reply) for group in self.groups for reply in group.replies),
            "variety": len({*one_each.values()}) / len(one_each),
            "distinct_share": sum(len(set(texts)) for texts in compared) / len(self.texts),
            **{name: checked[name] for name in ("followed", "correct") if checked[name] is not None},
        }


@dataclass
class Experience:
    """What an update needs of one prompt's episodes."""

    group: Group
    per_token: Tensor  # [4, tokens]: log-probs and values at rollout, advantages, returns


@dataclass
class Explorer:
    policy: Policy
    reference: Policy | None  # None where it is the policy with its adapter switched off
    reward: Mixture
    settings: PPOSettings

    def explore(self, prompts: list[RenderedPrompt], seeds: list[str], samples: int) -> Episodes:
        policy, settings = self.policy, self.settings
        requests = [
            [Request(prompt.ids, settings.max_new_tokens, settings.temperature, f"{seed} {k}") for k in range(samples)]
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        with policy.frozen():
            finished = list(Sampler(policy).complete(chain(*requests)))
        groups = [Group(row[0].prompt, [request.tokens for request in row]) for row in requests]
        texts = [
            [policy.renderer.decode(reply, prompt.record.raw) for reply in group.replies]
            for prompt, group in zip(prompts, groups, strict=True)
        ]
        parts = self.reward.parts([prompt.record for prompt in prompts], texts)
        records = [prompt.record for prompt in prompts for _ in range(samples)]
        # Computed as the update will compute them, so that the ratio starts at 1 in any precision.
        old = policy.infer(groups, settings.temperature, entropy=True)
        return Episodes(
            groups=groups,
            texts=[text for row in texts for text in row],
            # A continuation needs no ending.
            stopped=[request.stopped or record.raw for request, record in zip(finished, records, strict=True)],
            scores=list(map(self.reward.total, parts)),
            log_probs=old.log_probs.cpu(),
            reference_log_probs=self._reference_log_probs(groups).cpu(),
            values=old.values.cpu(),
            entropy=old.entropy.cpu(),
            parts=parts,
            prompts=records,
        )

    def rollout(self, prompts: list[RenderedPrompt], seed: str, samples: int) -> Episodes:
        """Each process explores its share of the prompts, and all receive all the episodes."""
        mine = processes.share(range(len(prompts)))
        share, seeds = [prompts[index] for index in mine], [f"{seed} {index}" for index in mine]
        parts = processes.on_each(lambda: self.explore(share, seeds, samples) if share else None)
        fields = zip(*filter(None, parts), strict=True)
        return Episodes._make(torch.cat(field) if torch.is_tensor(field[0]) else [*chain(*field)] for field in fields)

    def _reference_log_probs(self, groups: list[Group]) -> Tensor:
        if self.reference is not None:
            return self.reference.infer(groups, self.settings.temperature).log_probs
        with self.policy.adapter.disable_adapter():
            return self.policy.infer(groups, self.settings.temperature, values=False).log_probs


def assign_credit(episodes: Episodes, settings: PPOSettings, kl_coefficient: float) -> tuple[list[Experience], Metrics]:
    lengths = torch.tensor(episodes.lengths)
    mask = torch.arange(int(lengths.max())) < lengths[:, None]  # [episodes, tokens]

    def padded(flat: Tensor) -> Tensor:
        return torch.zeros(mask.shape).masked_scatter(mask, flat)

    scores = torch.tensor(episodes.scores) - settings.unfinished_penalty * ~torch.tensor(episodes.stopped)
    kl = padded(episodes.log_probs - episodes.reference_log_probs)
    if settings.critic == "shared":  # a separate critic starts out predicting the scores as they are
        scores = losses.centre(scores, settings.samples_per_prompt)
    rewards = losses.token_rewards(scores, kl, mask, kl_coefficient)
    advantages, returns = losses.gae(rewards, padded(episodes.values), mask, settings.gamma, settings.gae_lambda)
    advantages = advantages if settings.no_whitening else losses.whiten(advantages, mask)

    per_token = torch.stack([episodes.log_probs, episodes.values, advantages[mask], returns[mask]])
    by_prompt = per_token.split([sum(map(len, group.replies)) for group in episodes.groups], dim=1)
    fit = {
        "explained_variance": float(losses.explained_variance(episodes.values, returns[mask])),
        "return_variance": float(returns[mask].var(correction=0)),
    }
    return list(map(Experience, episodes.groups, by_prompt)), fit
