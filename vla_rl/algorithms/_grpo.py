"""GRPO: episodes from one start are compared with each other, so no critic is needed."""

from dataclasses import dataclass

import numpy as np

from vla_rl._errors import check_count
from vla_rl.algorithms._maths import group_advantages
from vla_rl.algorithms._update import OnPolicy, Run
from vla_rl.protocols import Reward
from vla_rl.types import Episode

_SAME_RETURN = 1e-4  # returns closer than this differ only by rounding


@dataclass(kw_only=True)
class GRPO(OnPolicy):
    groups: int = 8
    group_size: int = 8
    sampling_rounds: int = 3
    clip_high: float = 0.28  # "clip-higher": an unlikely action may gain more than a likely one may lose
    length_normalised: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(check_count, 1, "groups", "sampling_rounds")
        self._check(check_count, 2, "group_size")

    def _iterate(self, run: Run, reward: Reward, iteration: int, rng: np.random.Generator) -> dict[str, float]:
        episodes: list[Episode] = []
        advantages: list[np.ndarray] = []
        tried = useful = 0
        for _ in range(self.sampling_rounds):  # dynamic sampling: groups that teach nothing are drawn again
            fresh = run(self.groups - useful, self.group_size)
            for first in range(0, len(fresh), self.group_size):
                group = [episode for episode in fresh[first : first + self.group_size] if len(episode.steps)]
                returns = np.array([reward(episode).sum() for episode in group])
                tried += 1
                if len(group) > 1 and np.ptp(returns) > _SAME_RETURN:
                    useful += 1
                    episodes += group
                    advantages += map(np.full, [len(episode.steps) for episode in group], group_advantages(returns))
            if useful == self.groups:
                break
        return {"signal": useful / tried} | (self._update(episodes, advantages, rng) if useful else {})
