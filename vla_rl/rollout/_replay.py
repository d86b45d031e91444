"""An actor that plays recorded actions again."""

import numpy as np

from vla_rl.types import LIBERO_ACTIONS, Observation, Sample


class Replay:
    """Plays recorded actions [steps, A] again, by each episode's seed."""

    action_spec = LIBERO_ACTIONS
    cameras: tuple[str, ...] = ()

    def __init__(self, actions: dict[int, np.ndarray], horizon: int = 1) -> None:
        self._actions, self._ahead = actions, np.arange(horizon)

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        chunks = [self._actions[seed].take(step + self._ahead, 0, mode="clip") for seed, step in obs.keys.tolist()]
        return Sample(np.array(chunks))
