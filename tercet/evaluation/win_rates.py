"""A win rate, as judged and as it would be between replies of equal length."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from tercet.evaluation.intervals import Z, wilson

# Weak normal priors on the log-odds of the model's own edge, and of length's effect. Where the data cannot tell the
# two apart, length gets the credit and the interval stays wide.
PRIOR_DEVIATIONS = np.array([2.0, 10.0])


def _sigmoid(values: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(values / 2)) / 2


def length_controlled(wins: Sequence[float], longer_by: Sequence[int]) -> tuple[float, float, float]:
    """(rate, low, high): a logistic fit of the wins to the difference in length, read where that is zero."""
    differences, outcomes = np.array(longer_by, dtype=float), np.array(wins)
    # Squashed, so that a few very long replies cannot set the slope.
    features = np.stack([np.ones_like(differences), np.tanh(differences / max(1.0, np.abs(differences).mean()))], 1)
    precision, weights = np.diag(PRIOR_DEVIATIONS**-2), np.zeros(2)
    for _ in range(200):  # Newton's method, in short steps
        chances = _sigmoid(features @ weights)
        covariance = np.linalg.inv(features.T * (chances * (1 - chances)) @ features + precision)
        step = covariance @ (features.T @ (outcomes - chances) - precision @ weights)
        weights += step / max(1.0, np.abs(step).max())
    rate, low, high = _sigmoid(weights[0] + Z * np.sqrt(covariance[0, 0]) * np.array([0, -1, 1])).tolist()
    return rate, low, high


def win_figures(wins: Sequence[float | None], longer_by: Sequence[int]) -> dict[str, object]:
    """Pairs without a verdict are left out, and `judged` counts the rest."""
    judged = [(win, difference) for win, difference in zip(wins, longer_by, strict=True) if win is not None]
    if not judged:
        return {"judged": 0}
    outcomes, differences = zip(*judged, strict=True)
    rate, *interval = length_controlled(outcomes, differences)
    return {
        "judged": len(judged),
        "win_rate": fmean(outcomes),
        "win_rate_interval": list(wilson(fmean(outcomes), len(judged))),
        "length_controlled": rate,
        "length_controlled_interval": interval,
    }
