"""PPO's arithmetic (Schulman et al. 2016 and 2017), as pure tensor functions.

Rewards and advantages are [episodes, tokens] with a mask; the losses are per token, in any shape.
"""

import torch
from torch import Tensor


def centre(scores: Tensor, samples_per_prompt: int) -> Tensor:
    """Scores [episodes] less their prompt's mean; or less the batch's, with one sample per prompt."""
    groups = scores.view(-1, samples_per_prompt if samples_per_prompt > 1 else len(scores))
    return (groups - groups.mean(dim=1, keepdim=True)).flatten()


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coefficient: float) -> Tensor:
    """The KL penalty at every token, and the episode's score at its last."""
    rewards = torch.where(mask, -kl_coefficient * kl, 0)
    return rewards.scatter_add(1, mask.sum(dim=1, keepdim=True) - 1, scores[:, None])


def adapted_kl_coefficient(coefficient: float, kl: float, target: float, rate: float) -> float:
    """A proportional controller (Ziegler et al. 2019): it rises while the KL is above its target, and falls below."""
    return coefficient * (1 + rate * max(-1.0, min(1.0, kl / target - 1)))


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation. Returns (advantages, returns); past an episode's end all is 0."""
    rewards, values = torch.where(mask, rewards, 0), torch.where(mask, values, 0)
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards + gamma * next_values - values
    for token in reversed(range(rewards.shape[1] - 1)):
        advantages[:, token] += gamma * lam * advantages[:, token + 1]
    return advantages, advantages + values


def whiten(advantages: Tensor, mask: Tensor) -> Tensor:
    real = advantages[mask]
    return torch.where(mask, (advantages - real.mean()) / (real.std(correction=0) + 1e-6), 0)


def policy_loss(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float) -> Tensor:
    ratio = (log_probs - old_log_probs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """1 for a perfect value function, 0 for one no better than a constant."""
    variance = returns.var(correction=0)
    return torch.where(variance > 0, 1 - (returns - values).var(correction=0) / variance, 0)
