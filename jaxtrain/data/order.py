"""Which examples each step trains on: a function of the seed, the sizes and the step alone."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np


def seeded(seed: int, purpose: str, number: int) -> np.random.RandomState:
    """An independent stream. RandomState, as NumPy promises never to change what it draws."""
    return np.random.RandomState([seed, number, *purpose.encode()])


@lru_cache(maxsize=3)
def _shuffled(examples: int, seed: int, epoch: int) -> np.ndarray:
    return seeded(seed, "order", epoch).permutation(examples)


@dataclass(frozen=True)
class ExampleOrder:
    """Each epoch is a new shuffle, cut into batches. Its last batch may be short."""

    examples: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.examples // self.batch_size)

    def at(self, step: int) -> np.ndarray:
        """The examples of a step, counted from 0."""
        epoch, batch = divmod(step, self.steps_per_epoch)
        start = batch * self.batch_size
        return _shuffled(self.examples, self.seed, epoch)[start : start + self.batch_size]

    def seen_before(self, step: int) -> int:
        epoch, batch = divmod(step, self.steps_per_epoch)
        return epoch * self.examples + batch * self.batch_size

    def total(self, sizes: np.ndarray, first: int, stop: int) -> int:
        """The sum of a number for each example, over these steps."""
        epochs = 0 if first % self.steps_per_epoch else (stop - first) // self.steps_per_epoch
        rest = range(first + epochs * self.steps_per_epoch, stop)
        in_rest = sum(int(sizes[self.at(step)].sum()) for step in rest)
        return in_rest + epochs * int(sizes.sum()) if epochs else in_rest
