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
        state = _statistics(states, least_state_spread(states, action_spec))
        return cls(tuple(cameras), action_spec, state, _statistics(actions, _MIN_SPREAD))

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


def least_state_spread(states: np.ndarray, action_spec: ActionSpec) -> np.ndarray:
    """Return [S]: the finest unit in which a policy should read each number of states [N, S].

    A joint that the demonstrations never turn may be in degrees, where one step of its encoder would be many times
    `_MIN_SPREAD`. So it is read about as finely as the other joints.
    """
    least = np.full(states.shape[1], _MIN_SPREAD)
    if action_spec.space.startswith("joint") and action_spec.scale and least.size:
        joints = slice(len(action_spec.scale))
        least[joints] = max(np.median(states[:, joints].std(0)) / 2, _MIN_SPREAD)
    return least


def _statistics(values: np.ndarray, least_spread: np.ndarray | float) -> Statistics:
    values = values.astype(np.float64)
    found = {"mean": values.mean(0), "std": values.std(0).clip(least_spread)}
    for low, high, percent in (("min", "max", 0), ("q01", "q99", 1), ("q10", "q90", 10)):
        lowest, highest = np.percentile(values, [percent, 100 - percent], axis=0)
        widening = (2 * least_spread - (highest - lowest)).clip(0) / 2
        found[low] = lowest - widening
        found[high] = highest + widening
    return {name: numbers.tolist() for name, numbers in found.items()}
