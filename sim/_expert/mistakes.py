"""The course of one episode in which the expert goes wrong."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from vla_rl.sim._expert import plan
from vla_rl.sim._expert.scene import scene_of
from vla_rl.sim._scenes.physics import Simulator

MISTAKES = ("stall", "drop", "retry", "wrong_object")
_ONSET_PROGRESS = {"stall": (0.1, 0.75), "drop": (0.4, 0.6), "retry": (0.4, 0.6)}  # drawn from this range
_STEPS_AFTER_ONSET = {"stall": 30, "drop": 45, "retry": math.inf, "wrong_object": 12}  # until the episode ends
_FUMBLE_STEPS = 10  # from letting go until the hand moves on
_MAX_DECOY_STEPS = 200  # the expert cannot lift everything
_OPEN = -1.0  # the gripper's command


class Decision(NamedTuple):
    """One row's action [7], and whether its episode ends once that has run."""

    action: np.ndarray
    done: bool


class Mistake:
    """Follows the expert until the mistake's onset, and then acts the mistake out."""

    def __init__(self, kind: str, seed: int) -> None:
        self._kind = kind
        self._seed = seed
        self._onset: int | None = None  # the step at which things went wrong
        self._gripper = _OPEN  # the expert's last command

    def decide(self, sim: Simulator, info: dict[str, Any], row: int, step: int) -> Decision:
        """Return what to do at `step`, in row `row` of the environment's `info`."""
        rng = np.random.default_rng(self._seed)  # anew, so that every step of the episode draws the same
        decoy = None
        if self._kind == "wrong_object":
            decoys = _decoys(sim)
            if decoys:
                decoy = decoys[rng.integers(len(decoys))]
            else:
                self._kind = "drop"
        scene = scene_of(sim, decoy)
        scene.load(info["sim_state"][row], info["fixtures"][row])

        if decoy is None:
            is_due = info["progress"][row] >= rng.uniform(*_ONSET_PROGRESS[self._kind])
        else:
            is_due = step >= _MAX_DECOY_STEPS or all(scene.met(term) for term in scene.meta["goal"])
        if self._onset is None and is_due:
            self._onset = step

        if self._onset is None or (self._kind == "retry" and step - self._onset >= _FUMBLE_STEPS):
            action = plan.act(scene)
            self._gripper = action[6]
            return Decision(action, done=False)
        elapsed = step - self._onset
        action = self._wrong_action(elapsed, info["privileged"][row])
        return Decision(action, done=elapsed >= _STEPS_AFTER_ONSET[self._kind])

    def _wrong_action(self, elapsed: int, privileged: np.ndarray) -> np.ndarray:
        action = np.zeros(7)
        if self._kind == "stall":
            action[6] = self._gripper
            return action
        action[6] = _OPEN
        if _FUMBLE_STEPS // 2 <= elapsed < 2 * _FUMBLE_STEPS:
            action[2] = 0.5  # up, and clear of what it dropped
        if self._kind == "drop" and elapsed >= _FUMBLE_STEPS:
            to_object, to_target = privileged[2:].reshape(2, 3)
            action[:2] = (10 * (to_object + to_target)[:2]).clip(-0.8, 0.8)
        return action


@functools.cache
def _decoys(sim: Simulator) -> list[str]:
    """Return the movable objects that the goal does not name; none, if the goal moves no object."""
    goal = sim.meta["goal"]
    if not any("object" in term for term in goal):
        return []
    named = {term[key] for term in goal for key in ("object", "target") if key in term}
    return [name for name, spec in sim.meta["objects"].items() if spec["qpos"] is not None and name not in named]
