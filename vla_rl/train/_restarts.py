"""Moments of earlier episodes at which new ones begin, so that practice goes to the part that fails."""

from typing import Any

import numpy as np

from vla_rl.types import ScoredEpisode

Point = dict[str, Any]  # JSON: a `snapshot`, its `task` and `placement`, and the `wins` and `tries` from it

_KEPT = 64
_OF_AN_EPISODE = 16  # at most
_LATEST = 0.7  # of the step limit: from later on, there is too little time to finish
# What a new point is credited with, of one try.
_AFTER_SUCCESS = 0.5
_AFTER_FAILURE = 0.15


def draw_points(points: list[Point], count: int, rng: np.random.Generator) -> list[Point]:
    """Return `count` of the points. Those from which the outcome is least certain have the most to teach."""
    weights = np.array([_uncertainty(point) for point in points])
    return [points[index] for index in rng.choice(len(points), count, p=weights / weights.sum())]


def add_points(points: list[Point], scored: ScoredEpisode, step_limit: int, rng: np.random.Generator) -> None:
    """Keep the moments of the episode that are worth practising from.

    Of a success, those are many, so that practice can work back from the goal to the start. A restarted success gives
    none: its moments are later and easier still, and would crowd out the others. Of a failure, it is where the reward
    last paid, which is the start of the stage that failed. A failure that earned nothing shows no such moment.
    """
    episode, rewards = scored
    if episode.success and episode.spec.snapshot is not None:
        return
    moments = list(range(1, len(rewards)))
    if not episode.success:
        moments = [moment for moment in moments if rewards[moment - 1] > 0][-1:]
    moments = [moment for moment in moments if episode.snapshots[moment]["elapsed"] <= _LATEST * step_limit]
    for moment in rng.permutation(moments)[:_OF_AN_EPISODE]:
        points.append(
            {
                "snapshot": episode.snapshots[moment],
                "task": episode.spec.task,
                "placement": episode.spec.placement,
                "wins": _AFTER_SUCCESS if episode.success else _AFTER_FAILURE,
                "tries": 1,
            }
        )
    while len(points) > _KEPT:
        del points[int(np.argmin([_uncertainty(point) for point in points]))]  # the oldest among equals


def _uncertainty(point: Point) -> float:
    rate = point["wins"] / point["tries"]
    return rate * (1 - rate)
