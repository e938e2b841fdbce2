"""InstructGPT's ranking loss (Ouyang et al. 2022, equation 1), and its counterpart for a single rated reply."""

from torch import Tensor
from torch.nn.functional import logsigmoid


def margins(scores: Tensor, better: Tensor) -> Tensor:
    """The winner's score less the loser's, for each verdict.

    scores: [K]. better: [K, K], how often reply i beat reply j: in a ranking, once or never. A tie is in neither order.
    """
    return (scores[:, None] - scores).flatten().repeat_interleave(better.flatten().long())


def ranking_loss(scores: Tensor, better: Tensor) -> Tensor:
    """The mean of -log sigmoid(winner - loser) over one ranking's pairs, so each ranking weighs the same."""
    return -logsigmoid(margins(scores, better)).mean()


def thumb_loss(score: Tensor, is_up: bool) -> Tensor:
    """The score is the log-odds of a thumb up: a ranking against a fixed reply that scores 0."""
    return -logsigmoid(score if is_up else -score)


def pair_accuracy(scores: Tensor, better: Tensor) -> Tensor:
    """The share of one ranking's pairs that the scores put in order. Equal scores count as half."""
    return (margins(scores, better).sign().mean() + 1) / 2
