"""Success, plus a payment for rising progress."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vla_rl._adapters.algorithm import algorithm_traits
from vla_rl._settings.algorithms import PPOSettings
from vla_rl._settings.rewards import MilestoneRewardSettings
from vla_rl._support.errors import UserError
from vla_rl.protocols import Algorithm
from vla_rl.rewards._outcome import at_the_end
from vla_rl.rewards._progress import ProgressReward
from vla_rl.types import Episode

_CANNOT_BE_FARMED = (*ProgressReward.audit_checks, "frozen_range", "gain_a_loop")  # by standing still, or by loops


@dataclass(kw_only=True)
class ShapedReward(ProgressReward):
    """Robo-Dopamine: success, plus the discounted change in progress. The best policy stays the best.

    The discount is that of the run's algorithm. Outside a run, it is PPO's default.
    """

    audit_checks = _CANNOT_BE_FARMED
    _gamma = PPOSettings.gamma

    def bind(self, algorithm: Algorithm) -> None:
        """Take the algorithm's discount, or refuse one that has none."""
        gamma = algorithm_traits(algorithm).gamma
        if gamma is None:
            raise UserError(
                "Invariant shaping cannot help GRPO, or any algorithm without a `gamma`: it adds the same amount to "
                "every return from one start, so no advantage changes. Use algorithm=ppo, or reward=milestones."
            )
        self._gamma = gamma

    def __call__(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        """Return rewards [T] for each episode."""
        rewards = []
        for episode in episodes:
            change = shaping(episode.progress, self._gamma, episode.terminal)
            rewards.append(at_the_end(episode, episode.success) + self.weight * change)
        return rewards


@dataclass(kw_only=True)
class MilestoneReward(MilestoneRewardSettings, ProgressReward):
    """VLA-RL: success, plus each new best of progress, paid once. Ground regained pays nothing."""

    audit_checks = _CANNOT_BE_FARMED

    def __call__(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        """Return rewards [T] for each episode."""
        rewards = []
        for episode in episodes:
            best = np.maximum.accumulate(episode.progress)
            if self.milestones:
                best = np.floor(best * self.milestones + 1e-9) / self.milestones
            weight = 0 if self.gated and not episode.success else self.weight
            rewards.append(at_the_end(episode, episode.success) + weight * np.diff(best))
        return rewards


def shaping(potential: np.ndarray, gamma: float, terminal: bool) -> np.ndarray:
    """Return the discounted changes [T] of a potential [T + 1].

    Invariance needs a terminal state's potential to be 0. A time limit keeps its own.
    """
    following = np.append(potential[1:-1], 0.0 if terminal else potential[-1])
    return gamma * following - potential[:-1]
