"""GRPO: episodes from one start are compared with each other, so no value network is needed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vla_rl._settings.algorithms import GRPOSettings
from vla_rl.algorithms._maths import advantages_by_stage, advantages_to_go, group_advantages
from vla_rl.algorithms._on_policy import OnPolicy
from vla_rl.protocols import EpisodeSource
from vla_rl.types import Needs, ScoredEpisode

_SAME_RETURN = 1e-4  # returns closer than this differ only by rounding


@dataclass(kw_only=True)
class GRPO(GRPOSettings, OnPolicy):
    """Group relative policy optimisation, with SimpleVLA-RL's dynamic sampling and higher clip.

    An iteration calls `is_useful` and `advantages` for each group, and then `update`. Each may be overridden.
    """

    needs = Needs(repeated_starts=True)

    @property
    def episodes_per_draw(self) -> int:
        """The most episodes that it asks for at once."""
        return self.groups * self.group_size

    def iterate(self, source: EpisodeSource) -> dict[str, float]:
        """Draw groups until `groups` are useful or the rounds run out, update on those, and return metrics."""
        useful: list[list[ScoredEpisode]] = []
        episode_costs: list[float] = []
        drawn = 0
        for _ in range(self.sampling_rounds):
            for group in source.draw(self.groups - len(useful), self.group_size):
                drawn += 1
                episode_costs += [episode.costs.sum() for episode, _ in group]
                if self.is_useful(group):
                    useful.append(group)
            if len(useful) >= self.groups:
                break
        if not drawn:  # an arm's episodes have run out
            return {"signal": 0.0}

        metrics = {"signal": len(useful) / drawn}
        episodes = [episode for group in useful for episode, _ in group]
        advantages = []
        for group in useful:
            advantages += self.advantages(self._trusted_rewards(group))
        if self.cost_limit is not None and episode_costs:
            metrics["multiplier"] = self._constraint.adjust(episode_costs)
            cost_advantages = []
            for group in useful:
                cost_advantages += self.advantages([episode.costs for episode, _ in group])
            advantages = self._constraint.combine(advantages, cost_advantages)

        if not episodes:
            self._without_update(source.rng)
            return metrics
        return metrics | self.update(episodes, advantages, source.rng)

    def is_useful(self, group: Sequence[ScoredEpisode]) -> bool:
        """Return whether a group has anything to teach: its returns differ, or under a cost limit its costs."""
        if len(group) < 2:
            return False
        if self.mixed_groups_only and len({episode.success for episode, _ in group}) == 1:
            return False
        if _differ(self._trusted_rewards(group)):
            return True
        return self.cost_limit is not None and _differ([episode.costs for episode, _ in group])

    def advantages(self, rewards: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return advantages [T] for each episode of one group, from their rewards [T]."""
        if not _differ(rewards):
            return [np.zeros(len(earned)) for earned in rewards]
        if self.stage_credit:
            return advantages_by_stage(rewards)
        if self.reward_to_go:
            return advantages_to_go(rewards)
        standardised = group_advantages(np.array([earned.sum() for earned in rewards]))
        return [np.full(len(earned), value) for earned, value in zip(rewards, standardised, strict=True)]

    def _trusted_rewards(self, group: Sequence[ScoredEpisode]) -> list[np.ndarray]:
        """Standardising would make a model's noise count as much as a grasp, so a narrow group gets zeros."""
        rewards = [earned for _, earned in group]
        if _spread(rewards) < self.min_spread:
            return [np.zeros(len(earned)) for earned in rewards]
        return rewards


def _spread(rewards: Sequence[np.ndarray]) -> float:
    return float(np.ptp([earned.sum() for earned in rewards]))


def _differ(rewards: Sequence[np.ndarray]) -> bool:
    return _spread(rewards) > _SAME_RETURN
