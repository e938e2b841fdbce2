import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import close

from tercet.ppo import losses


def test_the_score_reaches_every_real_token_and_junk_in_padding_changes_nothing():
    mask = torch.tensor([[True, True, True, False, False]])
    whitened = []
    for junk in (0.0, 99.0, math.nan):
        zeros = torch.tensor([[0, 0, 0, junk, junk]])
        rewards = losses.token_rewards(torch.ones(1), zeros, mask, 0.1)
        close(losses.gae(rewards, zeros, mask, 1, 1)[1], [[1, 1, 1, 0, 0]])
        whitened.append(losses.whiten(zeros + torch.arange(5), mask))
    close(torch.cat(whitened), [[-(1.5**0.5), 0, 1.5**0.5, 0, 0]] * 3)


def test_each_token_pays_for_its_own_kl():
    rewards = losses.token_rewards(torch.tensor([2.0]), torch.tensor([[1.0, -3.0]]), torch.ones(1, 2).bool(), 0.1)
    close(rewards, [[-0.1, 2.3]])


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_discounted_sum_of_td_errors(lengths, gamma, lam):
    rewards, values = torch.randn(2, len(lengths), 6, generator=torch.Generator().manual_seed(0))
    advantages, returns = losses.gae(rewards, values, torch.arange(6) < torch.tensor(lengths)[:, None], gamma, lam)
    for row, length in enumerate(lengths):
        value = [*values[row, :length].tolist(), 0]
        errors = [rewards[row, t] + gamma * value[t + 1] - value[t] for t in range(length)]
        expected = [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(length)]
        close(advantages[row, :length], expected)
        close(returns[row, :length], advantages[row, :length] + values[row, :length])


def test_clipping_stops_the_gradient_only_where_the_ratio_has_moved_far_the_rewarded_way():
    log_probs = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    loss = losses.policy_loss(log_probs, torch.zeros(5), torch.tensor([1.0, -1, 1, -1, 1]), 0.2)
    loss.sum().backward()
    close(loss, [-1.2, 1.5, -0.5, 0.8, -1.1])
    close(log_probs.grad, [0, 1.5, -0.5, 0, -1.1])


def test_the_value_loss_takes_the_worse_of_clipped_and_unclipped():
    close(losses.value_loss(torch.tensor([1.0, -1.0, 0.1]), torch.zeros(3), torch.ones(3), 0.2), [0.32, 2, 0.405])


def test_scores_are_centred_per_prompt_or_else_over_the_batch():
    scores = torch.tensor([1.0, 3, 10, 10])
    close(losses.centre(scores, 2), [-1, 1, 0, 0])
    close(losses.centre(scores, 1), [-5, -3, 4, 4])


def test_explained_variance():
    returns = torch.tensor([1.0, 2, 4])
    close([losses.explained_variance(values, returns) for values in (returns, torch.zeros(3))], [1, 0])
    assert losses.explained_variance(returns, torch.zeros(3)) == 0
