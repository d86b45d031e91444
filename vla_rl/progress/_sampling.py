"""Which frames of an episode to look at."""

import numpy as np


def resampled_frames(length: int, count: int) -> np.ndarray:
    """Return exactly `count` frame numbers, evenly spaced from the first to the last. A short episode repeats some."""
    return np.linspace(0, length - 1, count).round().astype(int)


def even_frames(length: int, count: int) -> np.ndarray:
    """Return at most `count` frame numbers, evenly spaced from the first to the last, none twice."""
    return resampled_frames(length, min(length, count))
