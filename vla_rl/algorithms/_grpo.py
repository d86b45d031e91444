"""GRPO: episodes from one start are compared with each other, so no critic is needed."""

from dataclasses import dataclass

import numpy as np

from vla_rl._support.errors import check_count, check_flag
from vla_rl.algorithms._maths import advantages_to_go, group_advantages
from vla_rl.algorithms._update import OnPolicy, Run
from vla_rl.types import Episode

_SAME_RETURN = 1e-4  # returns closer than this differ only by rounding


@dataclass(kw_only=True)
class GRPO(OnPolicy):
    groups: int = 8
    group_size: int = 8
    sampling_rounds: int = 3
    mixed_groups_only: bool = False
    reward_to_go: bool = False
    clip_high: float = 0.28  # "clip-higher": an unlikely action may gain more than a likely one may lose
    length_normalised: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(check_count, 1, "groups", "sampling_rounds")
        self._check(check_count, 2, "group_size")
        for name in ("mixed_groups_only", "reward_to_go"):
            check_flag(f"algorithm.{name}", getattr(self, name))

    def _iterate(self, run: Run, iteration: int, rng: np.random.Generator) -> dict[str, float]:
        seen: list[Episode] = []
        episodes: list[Episode] = []
        gains: list[np.ndarray] = []
        costs: list[np.ndarray] = []
        tried = useful = 0
        for _ in range(self.sampling_rounds):  # dynamic sampling: groups that teach nothing are drawn again
            fresh = run(self.groups - useful, self.group_size)
            for first in range(0, len(fresh), self.group_size):
                group = [entry for entry in fresh[first : first + self.group_size] if entry]
                members, returns = [episode for episode, _ in group], np.array([earned.sum() for _, earned in group])
                spent = np.array([episode.costs.sum() * (self.cost_limit is not None) for episode in members])
                seen, tried = seen + members, tried + 1
                mixed = len({episode.success for episode in members}) == 2 or not self.mixed_groups_only
                if len(group) > 1 and mixed and max(np.ptp(returns), np.ptp(spent)) > _SAME_RETURN:
                    useful += 1
                    episodes += members
                    gains += self._advantages([earned for _, earned in group])
                    costs += self._advantages([episode.costs for episode in members])
            if useful == self.groups:
                break
        metrics = {"signal": useful / tried}
        if self.cost_limit is not None and seen:
            metrics |= self._adjust_multiplier(seen)
            gains = self._constrained(gains, costs)
        return metrics | (self._update(episodes, gains, rng) if useful else {})

    def _advantages(self, rewards: list[np.ndarray]) -> list[np.ndarray]:
        if np.ptp(returns := np.array([earned.sum() for earned in rewards])) <= _SAME_RETURN:
            return [np.zeros(len(earned)) for earned in rewards]
        if self.reward_to_go:
            return advantages_to_go(rewards)
        return list(map(np.full, map(len, rewards), group_advantages(returns)))
