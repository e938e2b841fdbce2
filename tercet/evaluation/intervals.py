"""95% intervals."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean, stdev
from typing import Any

import numpy as np

Z = 1.96


def wilson(share: float, count: float) -> tuple[float, float]:
    """For a share of `count` independent trials. It stays honest near 0 and 1, and for few trials."""
    centre = share + Z**2 / (2 * count)
    reach = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    scale = 1 + Z**2 / count
    return max(0.0, (centre - reach) / scale), min(1.0, (centre + reach) / scale)


def auc(scores: Sequence[float], labels: Sequence[bool]) -> tuple[float, float, float]:
    """(area, low, high): the chance that a true item outscores a false one, a tie counting half.

    Its variance is at most that of a share over as many trials as the rarer label has items.
    """
    values, is_true = np.array(scores), np.array(labels)
    true, false = values[is_true], np.sort(values[~is_true])
    area = float(np.mean([np.searchsorted(false, true, "left"), np.searchsorted(false, true, "right")])) / len(false)
    return area, *wilson(area, min(len(true), len(false)))


@cache
def student_t(degrees: int, miss: float = 0.05) -> float:
    """The value that |t| exceeds with probability `miss`.

    Not from SciPy: once that is installed, transformers imports it, and every command starts later.
    """
    degrees = min(degrees, 2000)
    angles = np.linspace(0, math.pi / 2, 50_001)  # t = sqrt(degrees) * tan(angle)
    mass = np.cumsum([0, *np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1)])
    return math.sqrt(degrees) * math.tan(np.interp((1 - miss) * mass[-1], mass, angles))


def _reach_over_draws(values: Sequence[float], draws: Sequence[int] | None, miss: float = 0.05) -> float:
    """Half the interval of a mean, from how the draws differ: items that share a draw share its luck."""
    if draws is None or (count := len(set(draws))) < 2:
        return 0.0
    totals = np.bincount(draws, np.asarray(values, dtype=float) - fmean(values))
    return student_t(count - 1, miss) * math.sqrt(count / (count - 1) * (totals**2).sum()) / len(values)


def share_interval(hits: Sequence[float], draws: Sequence[int] | None = None) -> tuple[float, float]:
    """Wilson's interval, for as many independent items as would leave the share this uncertain."""
    share, reach = fmean(hits), _reach_over_draws(hits, draws)
    return wilson(share, min(len(hits), share * (1 - share) * (Z / reach) ** 2) if reach > 1e-9 else len(hits))


def mean_interval(
    values: Sequence[float], draws: Sequence[int] | None = None, bounds: Sequence[float] = (), miss: float = 0.05
) -> tuple[float, float]:
    """`bounds` are the least and the most that a value can be."""
    # The bounds count as two more items, so that a few equal values do not pass for certainty.
    padded = [*values, *bounds]
    critical = student_t(len(padded) - 1, miss)
    reach = max(critical * stdev(padded) / math.sqrt(len(values)), _reach_over_draws(values, draws, miss))
    least, most = bounds or (-math.inf, math.inf)
    return max(least, fmean(values) - reach), min(most, fmean(values) + reach)


def paired_difference(before: Sequence[float], after: Sequence[float]) -> dict[str, float]:
    """The mean change of a 0-to-1 measure over the same items."""
    changes = [new - old for old, new in zip(before, after, strict=True)]
    low, high = mean_interval(changes, bounds=(-1.0, 1.0))
    return {"change": fmean(changes), "low": low, "high": high}


def share(name: str, hits: Sequence[bool]) -> dict[str, Any]:
    """The fields `name` and `name_interval`, which are None without any trial."""
    rate = fmean(hits) if hits else None
    return {name: rate, f"{name}_interval": None if rate is None else list(wilson(rate, len(hits)))}
