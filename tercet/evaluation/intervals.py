"""95% intervals."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

Z = 1.96


def wilson(share: float, count: float) -> tuple[float, float]:
    """For a share of `count` independent trials. It stays honest near 0 and 1, and for few trials."""
    centre = share + Z**2 / (2 * count)
    reach = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    scale = 1 + Z**2 / count
    return max(0.0, (centre - reach) / scale), min(1.0, (centre + reach) / scale)


def paired_difference(before: Sequence[float], after: Sequence[float]) -> dict[str, float]:
    """The mean change of a 0-to-1 measure over the same items."""
    changes = [new - old for old, new in zip(before, after, strict=True)]
    mean = fmean(changes)
    # One item more each way, so that a few equal changes do not pass for certainty.
    reach = Z * stdev([*changes, -1, 1]) / math.sqrt(len(changes))
    return {"change": mean, "low": max(-1.0, mean - reach), "high": min(1.0, mean + reach)}
