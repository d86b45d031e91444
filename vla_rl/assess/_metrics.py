"""Scores of progress curves, and their intervals. A score that is undefined is None, never 0."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.stats import kendalltau, rankdata

from vla_rl.progress import auroc

Estimate = dict[str, Any]  # as results store it: `value`, its 95% `interval`, and the number of `episodes`

_RESAMPLES = 2000
_FLAT = 1e-6  # values that span no more than this are taken to be equal


def correlation(first: np.ndarray, second: np.ndarray) -> float | None:
    """Return Pearson's correlation over the places where both are known."""
    known = np.isfinite(first) & np.isfinite(second)
    if known.sum() < 2 or np.ptp(first[known]) <= _FLAT or np.ptp(second[known]) <= _FLAT:
        return None
    return float(np.corrcoef(first[known], second[known])[0, 1])


def voc(progress: np.ndarray) -> float | None:
    """Return the value-order correlation: Spearman's with time. At least half of the frames must have a value."""
    known = progress[np.isfinite(progress)]
    if len(known) < max(len(progress) / 2, 2) or np.ptp(known) <= _FLAT:
        return None
    return correlation(rankdata(known), np.arange(len(known), dtype=float))


def voc_f1(forward: float | None, backward: float | None) -> float | None:
    """Return the harmonic mean of VOC and VROC, or 0 unless both are positive."""
    if forward is None or backward is None:
        return None
    if min(forward, backward) <= 0:
        return 0.0
    return 2 * forward * backward / (forward + backward)


def negative_rate(progress: np.ndarray) -> float | None:
    """Return the share of steps in which progress falls."""
    steps = np.diff(progress)
    return mean_or_none(steps[np.isfinite(steps)] < 0)


def kendall_tau(pairs: Sequence[tuple[float, float]]) -> float | None:
    """Return tau-b of each episode's (score, quality). None if the qualities are equal, 0 if the scores are."""
    scores, qualities = np.array(pairs).T
    if np.ptp(qualities) <= _FLAT:
        return None
    return float(kendalltau(scores, qualities).statistic) if np.ptp(scores) > _FLAT else 0.0


def auroc_of_pairs(pairs: Sequence[tuple[float, bool]]) -> float | None:
    """Return the AUROC of each episode's (score, whether it succeeded)."""
    scores, successes = np.array(pairs).T
    return auroc(scores, successes)


def mean_or_none(values: Sequence[float] | np.ndarray) -> float | None:
    """Return the mean, or None if there are no values."""
    return float(np.mean(values)) if len(values) else None


def bootstrap(episodes: Sequence[Any], statistic: Callable[[list], float | None] = mean_or_none) -> Estimate:
    """Return the statistic of the episodes, with its 95% percentile interval over episodes drawn again."""
    value = statistic(list(episodes)) if episodes else None
    interval = None
    if value is not None and len(episodes) > 1:
        rng = np.random.default_rng(0)
        resampled = []
        for _ in range(_RESAMPLES):
            drawn = rng.integers(len(episodes), size=len(episodes))
            resampled.append(statistic([episodes[index] for index in drawn]))
        defined = [each for each in resampled if each is not None]
        interval = np.percentile(defined, [2.5, 97.5]).tolist()
    return {"value": value, "interval": interval, "episodes": len(episodes)}
