"""Rewards, computed from a finished episode."""

from dataclasses import dataclass

import numpy as np

from vla_rl._errors import check_number
from vla_rl.types import Episode

__all__ = ["StageReward", "SuccessReward"]


@dataclass(frozen=True)
class SuccessReward:
    """1 for the decision that succeeds."""

    def __call__(self, episode: Episode) -> np.ndarray:
        rewards = np.zeros(len(episode.steps))
        rewards[-1:] = episode.success
        return rewards


@dataclass(frozen=True)
class StageReward:
    """Success, plus `weight` times each new best of the simulator's progress. Ground regained pays nothing."""

    weight: float = 1.0

    def __post_init__(self) -> None:
        check_number("reward.weight", self.weight)

    def __call__(self, episode: Episode) -> np.ndarray:
        return SuccessReward()(episode) + self.weight * np.diff(np.maximum.accumulate(episode.progress))
