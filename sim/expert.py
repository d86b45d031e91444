"""`policy=scripted`: an expert that reads the simulator's state.

It keeps no memory: each action follows from the present state alone. So it recovers from any disturbance, and a
policy that sees the same scene can learn what it does.
"""

import mujoco
import numpy as np

from vla_rl.sim import _goals
from vla_rl.sim._bundle import Bundle, load_bundles
from vla_rl.sim._physics import Simulator, simulator
from vla_rl.sim.tasks import resolve_tasks
from vla_rl.types import LIBERO_ACTIONS, Observation, Sample

__all__ = ["ScriptedExpert"]

_GAIN = 20.0  # action for a metre of error. The arm then closes about a quarter of the error in each step
_OPEN, _CLOSED = -1.0, 1.0


class ScriptedExpert:
    action_spec = LIBERO_ACTIONS
    cameras: tuple[str, ...] = ()

    def __init__(self) -> None:
        self._bundles: dict[str, Bundle] = {}

    def sample(self, obs: Observation, greedy: bool = True) -> Sample:
        rows = zip(obs.info["task"], obs.info["sim_state"], obs.info["fixtures"], strict=True)
        return Sample(np.array([[self._act(*row)] for row in rows], np.float32))

    def _act(self, task: str, state: np.ndarray, fixtures: np.ndarray) -> np.ndarray:
        if task not in self._bundles:
            self._bundles[task] = load_bundles(resolve_tasks(task))[0]
        bundle = self._bundles[task]
        with simulator(bundle) as sim:
            sim.load(state[1 : 1 + bundle.model.nq], fixtures)
            mujoco.mj_fwdPosition(sim.model, sim.data)
            return _pick_and_place(sim, bundle.meta["goal"][0])


def _box(sim: Simulator, name: str) -> tuple[np.ndarray, np.ndarray]:
    own = sim.model.body_rootid[sim.model.geom_bodyid] == sim.meta["objects"][name]["body"]
    mats = sim.data.geom_xmat[own].reshape(-1, 3, 3)
    centres = sim.data.geom_xpos[own] + np.einsum("gij,gj->gi", mats, sim.model.geom_aabb[own, :3])
    halves = np.einsum("gij,gj->gi", np.abs(mats), sim.model.geom_aabb[own, 3:])
    return (centres - halves).min(0), (centres + halves).max(0)


def _pick_and_place(sim: Simulator, term: dict) -> np.ndarray:
    judge = _goals.Judge(sim.meta, sim.model, sim.data)
    entity = judge.terms[0]["object"]
    pairs = {frozenset(pair) for pair in judge.owners[sim.data.contact.geom].tolist()}
    held = {entity, _goals.LEFT_FINGER} in pairs and {entity, _goals.RIGHT_FINGER} in pairs
    hand = sim.data.site_xpos[sim.meta["grip_site"]]
    low, high = _box(sim, term["object"])
    centre = (low + high) / 2
    if held:
        target = sim.data.site_xpos[term["site"]]
        rim = _box(sim, term["target"])[1][2]
        move = target - centre
        away = np.hypot(*move[:2])
        move[2] = rim + 0.04 - np.clip(0.06 - away, 0, 0.04) * 3 - low[2]
        move[:2] *= np.clip(1 - move[2] / 0.12, 0, 1) * min(1, 0.05 / away)
        gripper = _CLOSED
    else:
        grasp = np.r_[centre[:2], max(high[2] - 0.03, centre[2])]
        move = grasp - hand
        away = np.hypot(*move[:2])
        gripper = _CLOSED if away < 0.015 and abs(move[2]) < 0.015 and sim.data.qpos[7] > 0.004 else _OPEN
        move[2] += np.clip(3 * (away - 0.01), 0, 0.09)
    return np.r_[np.clip(_GAIN * move, -1, 1), _level(sim), gripper]


def _level(sim: Simulator) -> np.ndarray:
    """The rotation command that points the hand straight down, with its fingers along the world's y."""
    mat = sim.data.site_xmat[sim.meta["grip_site"]].reshape(3, 3)
    goal = np.array([[0, 1, 0], [1, 0, 0], [0, 0, -1.0]])
    return np.clip(np.cross(mat.T, goal.T).sum(0), -0.5, 0.5)
