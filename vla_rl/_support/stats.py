"""Intervals for success rates, all at 95%."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import binomtest


def wilson(successes: int, episodes: int) -> list[float]:
    interval = binomtest(successes, episodes).proportion_ci(method="wilson")
    return [float(interval.low), float(interval.high)]


def tally(outcomes: Sequence[bool] | np.ndarray) -> dict[str, Any]:
    successes, episodes = int(sum(outcomes)), len(outcomes)
    return {
        "successes": successes,
        "episodes": episodes,
        "rate": successes / episodes,
        "interval": wilson(successes, episodes),
    }


def outcomes(*scores: dict[str, Any]) -> list[bool]:
    """Start by start, task after task."""
    return [flag for score in scores for task in score["tasks"].values() for flag in task["outcomes"]]


def paired(first: Sequence[bool], second: Sequence[bool]) -> dict[str, Any]:
    """How much better `first` did than `second` on the same starts.

    The p-value is McNemar's exact test. The interval is Newcombe's, from two Wilson intervals and their correlation.
    """
    a, b = np.array(first, bool), np.array(second, bool)
    both, wins, losses, neither = (int(cell.sum()) for cell in (a & b, a & ~b, ~a & b, ~a & ~b))
    one, other = tally(first), tally(second)
    spread = math.sqrt((both + wins) * (losses + neither) * (both + losses) * (wins + neither))
    agreement = both * neither - wins * losses
    correlation = (max(agreement - len(a) / 2, 0) if agreement > 0 else agreement) / spread if spread else 0.0

    def margin(x: float, y: float) -> float:
        return math.sqrt(max(x * x - 2 * correlation * x * y + y * y, 0))

    difference = one["rate"] - other["rate"]
    low = difference - margin(one["rate"] - one["interval"][0], other["interval"][1] - other["rate"])
    high = difference + margin(one["interval"][1] - one["rate"], other["rate"] - other["interval"][0])
    p_value = float(binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
    return {"difference": difference, "interval": [low, high], "wins": wins, "losses": losses, "p_value": p_value}


def describe(score: dict[str, Any]) -> str:
    low, high = score["interval"]
    return f"{score['successes']}/{score['episodes']} = {score['rate']:.0%} (95% interval {low:.0%} to {high:.0%})"


def describe_difference(pair: dict[str, Any]) -> str:
    low, high = (100 * bound for bound in pair["interval"])
    evidence = f"95% interval {low:+.0f} to {high:+.0f}; paired p = {pair['p_value']:.2g}"
    return f"{100 * pair['difference']:+.0f} points ({evidence})"
