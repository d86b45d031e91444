"""Which frames of an episode to look at."""

import numpy as np


def spread(length: int, count: int) -> np.ndarray:
    """Exactly `count` frame numbers from the first to the last. A short episode repeats some."""
    return np.linspace(0, length - 1, count).round().astype(int)


def evenly(length: int, count: int) -> np.ndarray:
    """Frame numbers from the first to the last, none twice."""
    return spread(length, min(length, count))
