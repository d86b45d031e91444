"""Random rows, some more often than others."""

from collections.abc import Sequence

import numpy as np


class Draws:
    """Draws rows with replacement, each in proportion to its weight."""

    def __init__(self, weights: Sequence[float] | np.ndarray) -> None:
        weights = np.asarray(weights, np.float64)
        self._count = len(weights)
        self._bounds = None if (weights == weights[0]).all() else np.cumsum(weights[:-1]) / weights.sum()

    def rows(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Return `size` indices."""
        if self._bounds is None:
            return rng.integers(self._count, size=size)
        return np.searchsorted(self._bounds, rng.random(size), "right")
