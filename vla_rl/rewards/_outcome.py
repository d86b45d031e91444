"""Rewards that the environment itself decides."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vla_rl._settings.rewards import ScaledRewardSettings
from vla_rl.types import Episode


@dataclass(kw_only=True)
class SuccessReward(ScaledRewardSettings):
    """Pays `scale` for the decision that succeeds."""

    def __call__(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        """Return rewards [T] for each episode."""
        return [at_the_end(episode, self.scale * episode.success) for episode in episodes]


@dataclass(kw_only=True)
class EnvReward(SuccessReward):
    """Pays `scale` times the environment's own reward. LIBERO's is success alone."""

    def __call__(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        """Return rewards [T] for each episode."""
        return [self.scale * np.asarray(episode.rewards) for episode in episodes]


def at_the_end(episode: Episode, amount: float) -> np.ndarray:
    """Return rewards [T] that are 0 but for the last decision."""
    rewards = np.zeros(len(episode.steps))
    rewards[-1:] = amount
    return rewards
