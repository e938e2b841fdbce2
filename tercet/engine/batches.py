"""The order of the data. It depends on the seed and the step alone, so a resumed run needs no record of it."""

import math
from functools import lru_cache

import numpy as np

from tercet.data.store import Store
from tercet.settings import TrainSettings


@lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


class Batches[Item]:
    def __init__(self, store: Store[Item], size: int, settings: TrainSettings, fill: bool = False):
        """With `fill`, an epoch's last batch wraps around instead of coming up short."""
        self.store, self.size, self.seed, self.fill = store, size, settings.seed, fill
        self.per_epoch = math.ceil(len(store) / size)
        self.steps = settings.max_steps or settings.epochs * self.per_epoch

    def at(self, step: int) -> list[Item]:
        epoch, index = divmod(step, self.per_epoch)
        order = _order(len(self.store), self.seed, epoch)
        end = (index + 1) * self.size
        places = range(index * self.size, end if self.fill else min(end, len(order)))
        return [self.store[order[place % len(order)]] for place in places]
