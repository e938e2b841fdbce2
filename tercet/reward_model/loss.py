"""InstructGPT's ranking loss (Ouyang et al. 2022, equation 1), and its counterpart for a single rated reply."""

from torch import Tensor
from torch.nn.functional import logsigmoid


def ranking_loss(scores: Tensor, better: Tensor) -> Tensor:
    """The mean of -log sigmoid(winner - loser) over one ranking's pairs, so each ranking weighs the same.

    scores: [K]. better: [K, K], true where reply i beats reply j; a tie is in neither order.
    """
    return -logsigmoid(scores[:, None] - scores)[better].mean()


def thumb_loss(score: Tensor, is_up: bool) -> Tensor:
    """The score is the log-odds of a thumb up: a ranking against a fixed reply that scores 0."""
    return -logsigmoid(score if is_up else -score)


def pair_accuracy(scores: Tensor, better: Tensor) -> Tensor:
    """The share of one ranking's pairs that the scores put in order. Equal scores count as half."""
    return ((scores[:, None] - scores)[better].sign().mean() + 1) / 2
