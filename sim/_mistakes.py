"""The scripted expert, made to go wrong in the ways that policies do. Progress models are audited on these episodes."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_rl.sim._expert import plan
from vla_rl.sim._expert.scene import scene_of
from vla_rl.sim._physics import Simulator
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.types import Observation, Sample

MISTAKES = ("stall", "drop", "retry", "wrong_object")
_WHEN = {"stall": (0.1, 0.75), "drop": (0.4, 0.6), "retry": (0.4, 0.6)}  # the progress at which it strikes
_AFTERMATH = {"stall": 30, "drop": 45, "wrong_object": 12}  # steps from the mistake to the episode's end
_FUMBLE_STEPS = 10
_DECOY_STEPS = 200  # the expert cannot lift everything


@dataclass
class _Memory:
    struck: int | None = None  # the step at which things went wrong
    gripper: float = -1.0


class MistakenExpert(ScriptedExpert):
    """`stall` stops for good. `drop` lets go, and travels on with an empty hand. `retry` lets go, and tries again.
    `wrong_object` does the task with a bystander; where there is none, or nothing to carry, it drops instead.
    """

    def __init__(self, mistake: str) -> None:
        super().__init__()
        self._mistake = mistake
        self._memories: dict[int, _Memory] = {}

    def sample(self, obs: Observation, greedy: bool = True) -> Sample:
        actions, done = zip(*(self._err(obs.info, row, *key) for row, key in enumerate(obs.keys.tolist())), strict=True)
        return Sample(np.array(actions, np.float32)[:, None], done=np.array(done))

    def _err(self, info: dict[str, Any], row: int, seed: int, step: int) -> tuple[np.ndarray, bool]:
        memory = self._memories[seed] = self._memories[seed] if step else _Memory()
        rng, mistake = np.random.default_rng(seed), self._mistake
        with self._simulator(info["task"][row]) as sim:
            decoys = _decoys(sim) if mistake == "wrong_object" else []
            if mistake == "wrong_object" and not decoys:
                mistake = "drop"
            scene = scene_of(sim, decoys[rng.integers(len(decoys))] if decoys else None)
            scene.load(info["sim_state"][row], info["fixtures"][row])
            if decoys:
                strikes = step >= _DECOY_STEPS or all(map(scene.met, scene.meta["goal"]))
            else:
                strikes = info["progress"][row] >= rng.uniform(*_WHEN[mistake])
            if memory.struck is None and strikes:
                memory.struck = step
            since = None if memory.struck is None else step - memory.struck
            if since is None or (mistake == "retry" and since >= _FUMBLE_STEPS):
                action = plan.act(scene)
                memory.gripper = action[6]
                return action, False
        action = np.r_[np.zeros(6), memory.gripper if mistake == "stall" else -1.0]
        if mistake != "stall" and since >= _FUMBLE_STEPS // 2:
            action[2] = 0.5 * (since < 2 * _FUMBLE_STEPS)
        if mistake == "drop" and since >= _FUMBLE_STEPS:
            to_object, to_target = info["privileged"][row][2:].reshape(2, 3)
            action[:2] = (10 * (to_object + to_target)[:2]).clip(-0.8, 0.8)
        return action, since >= _AFTERMATH.get(mistake, np.inf)


@functools.cache
def _decoys(sim: Simulator) -> list[str]:
    goal = sim.meta["goal"]
    named = {term[key] for term in goal for key in ("object", "target") if key in term}
    movable = [name for name, spec in sim.meta["objects"].items() if spec["qpos"] is not None and name not in named]
    return movable if any("object" in term for term in goal) else []
