"""Scores that rewards and critics share with the `progress` commands."""

import numpy as np
from scipy.stats import rankdata

_MIN_WORK_LEFT = 0.05  # so that a tiny step near the end is not magnified without bound


def auroc(scores: np.ndarray, successes: np.ndarray) -> float | None:
    """Return the chance that a success outscores a failure, where a tie counts half. None unless both occur."""
    successes = np.asarray(successes, bool)
    positives = successes.sum()
    negatives = (~successes).sum()
    if not positives or not negatives:
        return None
    mann_whitney_u = rankdata(scores)[successes].sum() - positives * (positives + 1) / 2
    return float(mann_whitney_u / (positives * negatives))


def pair_score(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the change in progress as a share of the work that was left, from -1 to 1. This is VLAC's scale."""
    work_left = (1 - before).clip(_MIN_WORK_LEFT)
    return ((after - before) / work_left).clip(-1, 1)
