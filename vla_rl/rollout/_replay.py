"""An actor that plays recorded actions again."""

import numpy as np

from vla_rl.types import LIBERO_ACTIONS, ActionSpec, Observation, Sample


class Replay:
    """`actions` maps an episode's seed to its actions [steps, A]. Past the end, the last one is repeated."""

    cameras: tuple[str, ...] = ()

    def __init__(
        self, actions: dict[int, np.ndarray], horizon: int = 1, action_spec: ActionSpec = LIBERO_ACTIONS
    ) -> None:
        self.action_spec = action_spec
        self._actions = actions
        self._offsets = np.arange(horizon)

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Return each row's next recorded chunk."""
        chunks = [self._actions[seed].take(step + self._offsets, 0, mode="clip") for seed, step in obs.keys.tolist()]
        return Sample(np.array(chunks))
