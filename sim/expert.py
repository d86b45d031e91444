"""`policy=scripted`: an expert that reads the simulator's state.

It keeps no memory: each action follows from the present state alone. So it recovers from any disturbance, and a
policy that sees the same scene can learn what it does.
"""

from contextlib import AbstractContextManager

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.sim._bundle import Bundle, load_bundles
from vla_rl.sim._expert import plan
from vla_rl.sim._expert.scene import scene_of
from vla_rl.sim._physics import Simulator, simulator
from vla_rl.sim.tasks import OTHER_SIMULATORS, resolve_tasks
from vla_rl.types import LIBERO_ACTIONS, Observation, Sample

__all__ = ["ScriptedExpert"]


class ScriptedExpert:
    """Picks and places, pushes, and works drawers, doors and knobs, as the task's goal asks."""

    needs_simulator = True
    action_spec = LIBERO_ACTIONS
    cameras: tuple[str, ...] = ()

    def __init__(self) -> None:
        self._bundles: dict[str, Bundle] = {}

    def sample(self, obs: Observation, greedy: bool = True) -> Sample:
        rows = zip(obs.info["task"], obs.info["sim_state"], obs.info["fixtures"], strict=True)
        return Sample(np.array([[self._act(*row)] for row in rows], np.float32))

    def check_tasks(self, tasks: list[str]) -> None:
        if any(task.partition("/")[0] in OTHER_SIMULATORS for task in tasks):
            raise UserError("The scripted expert knows only LIBERO's tasks. Give another policy=.")

    _check_tasks = check_tasks  # TRANSITIONAL

    def _act(self, task: str, state: np.ndarray, fixtures: np.ndarray) -> np.ndarray:
        with self._simulator(task) as sim:
            scene = scene_of(sim)
            scene.load(state, fixtures)
            return plan.act(scene)

    def _simulator(self, task: str) -> AbstractContextManager[Simulator]:
        if task not in self._bundles:
            self._bundles[task] = load_bundles(resolve_tasks(task))[0]
        return simulator(self._bundles[task])
