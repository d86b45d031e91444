"""Intervals for success rates, all at 95%."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import binomtest


def wilson(successes: int, episodes: int) -> list[float]:
    """Return Wilson's interval, as [low, high]."""
    interval = binomtest(successes, episodes).proportion_ci(method="wilson")
    return [float(interval.low), float(interval.high)]


def tally(outcomes: Sequence[bool] | np.ndarray) -> dict[str, Any]:
    """Return a score: the counts, the rate and its interval."""
    successes = int(sum(outcomes))
    episodes = len(outcomes)
    return {
        "successes": successes,
        "episodes": episodes,
        "rate": successes / episodes,
        "interval": wilson(successes, episodes),
    }


def outcomes(*scores: dict[str, Any]) -> list[bool]:
    """Return the outcomes that these scores hold, start by start and task after task."""
    return [flag for score in scores for task in score["tasks"].values() for flag in task["outcomes"]]


def paired(first: Sequence[bool], second: Sequence[bool]) -> dict[str, Any]:
    """Return how much better `first` did than `second` on the same starts.

    The p-value is McNemar's exact test. The interval is Newcombe's, from two Wilson intervals and their correlation.
    """
    a = np.array(first, bool)
    b = np.array(second, bool)
    wins = int((a & ~b).sum())
    losses = int((~a & b).sum())
    correlation = _phi(int((a & b).sum()), wins, losses, int((~a & ~b).sum()))

    def margin(x: float, y: float) -> float:
        return math.sqrt(max(x * x - 2 * correlation * x * y + y * y, 0))

    rate_a = a.mean().item()
    rate_b = b.mean().item()
    low_a, high_a = wilson(int(a.sum()), len(a))
    low_b, high_b = wilson(int(b.sum()), len(b))
    difference = rate_a - rate_b
    low = difference - margin(rate_a - low_a, high_b - rate_b)
    high = difference + margin(high_a - rate_a, rate_b - low_b)
    p_value = float(binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
    return {"difference": difference, "interval": [low, high], "wins": wins, "losses": losses, "p_value": p_value}


def _phi(both: int, wins: int, losses: int, neither: int) -> float:
    """Return the correlation of a 2 x 2 table, with Newcombe's continuity correction."""
    spread = math.sqrt((both + wins) * (losses + neither) * (both + losses) * (wins + neither))
    agreement: float = both * neither - wins * losses
    if agreement > 0:
        agreement = max(agreement - (both + wins + losses + neither) / 2, 0)
    return agreement / spread if spread else 0.0


def describe(score: dict[str, Any]) -> str:
    """Return a score in words."""
    low, high = score["interval"]
    return f"{score['successes']}/{score['episodes']} = {score['rate']:.0%} (95% interval {low:.0%} to {high:.0%})"


def describe_difference(pair: dict[str, Any]) -> str:
    """Return what `paired` gave, in words."""
    low, high = (100 * bound for bound in pair["interval"])
    evidence = f"95% interval {low:+.0f} to {high:+.0f}; paired p = {pair['p_value']:.2g}"
    return f"{100 * pair['difference']:+.0f} points ({evidence})"
