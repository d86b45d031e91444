"""Scores of progress curves. One that is undefined is None, never 0."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.stats import rankdata

_RESAMPLES = 2000


def correlation(first: np.ndarray, second: np.ndarray) -> float | None:
    """Pearson's, over the places where both are known."""
    known = np.isfinite(first) & np.isfinite(second)
    if known.sum() < 2 or not (np.ptp(first[known]) > 1e-6 and np.ptp(second[known]) > 1e-6):
        return None
    return float(np.corrcoef(first[known], second[known])[0, 1])


def voc(progress: np.ndarray) -> float | None:
    """Value-order correlation: Spearman's with time, ties sharing a rank. Most frames must have a value."""
    known = progress[np.isfinite(progress)]
    if len(known) < max(len(progress) / 2, 2) or np.ptp(known) <= 1e-6:
        return None
    return correlation(rankdata(known), np.arange(len(known), dtype=float))


def voc_f1(forward: float | None, backward: float | None) -> float | None:
    """The harmonic mean of VOC and VROC means nothing unless both are positive, and is then 0."""
    if forward is None or backward is None:
        return None
    return 2 * forward * backward / (forward + backward) if min(forward, backward) > 0 else 0.0


def negative_rate(progress: np.ndarray) -> float | None:
    steps = np.diff(progress)
    steps = steps[np.isfinite(steps)]
    return float(np.mean(steps < 0)) if len(steps) else None


def auroc(scores: np.ndarray, successes: np.ndarray) -> float | None:
    """The chance that a success outscores a failure. A tie counts half."""
    successes = np.asarray(successes, bool)
    wins, losses = successes.sum(), (~successes).sum()
    return (
        float((rankdata(scores)[successes].sum() - wins * (wins + 1) / 2) / (wins * losses))
        if wins and losses
        else None
    )


def pair_score(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """VLAC's scale, its accumulation undone: the gain as a share of the work that was left."""
    return ((after - before) / (1 - before).clip(0.05)).clip(-1, 1)


def step_weights(progress: np.ndarray, sharpness: float) -> np.ndarray:
    """GVL's imitation weight for each gap between frames. A gap with an unknown end gets 1."""
    return np.exp(sharpness * np.nan_to_num(np.diff(progress)))


def mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values)) if len(values) else None


def bootstrap(episodes: Sequence[Any], statistic: Callable[[list], float | None] = mean) -> dict[str, Any]:
    """The statistic, and its 95% percentile interval over episodes drawn again."""
    value, interval = statistic(list(episodes)) if episodes else None, None
    if value is not None and len(episodes) > 1:
        rng = np.random.default_rng(0)
        draws = (rng.integers(len(episodes), size=len(episodes)) for _ in range(_RESAMPLES))
        values = [statistic([episodes[index] for index in draw]) for draw in draws]
        interval = np.percentile([value for value in values if value is not None], [2.5, 97.5]).tolist()
    return {"value": value, "interval": interval, "episodes": len(episodes)}


def show(estimate: dict[str, Any]) -> str:
    if estimate["value"] is None:
        return "undefined"
    return f"{estimate['value']:.2f}" + (
        " ({:.2f} to {:.2f})".format(*estimate["interval"]) if estimate["interval"] else ""
    )
