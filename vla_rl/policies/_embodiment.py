"""Another robot than a published checkpoint was trained for: its cameras, actions and statistics."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.types import ActionSpec

Statistics = dict[str, list[float]]  # each of _NAMES, for each number

_NAMES = ("mean", "std", "min", "max", "q01", "q10", "q90", "q99")
_MIN_SPREAD = 0.01  # a number that the data hold still must not be blown up


@dataclass(frozen=True)
class Embodiment:
    """What `sft` found in the data. It takes the place of the checkpoint's own conventions."""

    cameras: tuple[str, ...]
    action_spec: ActionSpec
    state: Statistics
    action: Statistics

    @classmethod
    def of_data(
        cls, cameras: Sequence[str], action_spec: ActionSpec, states: np.ndarray, actions: np.ndarray
    ) -> "Embodiment":
        """Return the robot that these states [N, S] and actions [N, A] are from."""
        return cls(tuple(cameras), action_spec, _statistics(states), _statistics(actions))

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Embodiment":
        """Return the one that a checkpoint stored."""
        try:
            action_spec = ActionSpec.from_json(values["action_spec"])
            robot = cls(tuple(map(str, values["cameras"])), action_spec, values["state"], values["action"])
            state, action = (np.array([part[name] for name in _NAMES], float) for part in (robot.state, robot.action))
            is_sound = state.ndim == 2 and action.shape[1:] == (action_spec.size,)
            is_sound = is_sound and np.isfinite(state).all() and np.isfinite(action).all()
        except (KeyError, TypeError, ValueError):
            is_sound = False
        if not is_sound:
            raise UserError("The checkpoint's description of its robot is damaged. Use another checkpoint.")
        return robot

    def to_json(self) -> dict[str, Any]:
        """Return it as plain data."""
        return asdict(self)

    @property
    def state_size(self) -> int:
        """How many numbers its state has."""
        return len(self.state["mean"])


def _statistics(values: np.ndarray) -> Statistics:
    values = values.astype(np.float64)
    found = {"mean": values.mean(0), "std": values.std(0).clip(_MIN_SPREAD)}
    for low, high, percent in (("min", "max", 0), ("q01", "q99", 1), ("q10", "q90", 10)):
        lowest, highest = np.percentile(values, [percent, 100 - percent], axis=0)
        widening = (2 * _MIN_SPREAD - (highest - lowest)).clip(0) / 2
        found[low] = lowest - widening
        found[high] = highest + widening
    return {name: numbers.tolist() for name, numbers in found.items()}
