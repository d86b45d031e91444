"""A fork of LIBERO may mean something else by the same predicate, so its own code judges its tasks."""

import functools
import threading
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from vla_rl.sim._official import libero, vla_arena
from vla_rl.sim._scenes.physics import place_fixtures
from vla_rl.sim._worker import Worker
from vla_rl.sim.tasks import Task

_KEPT_TASKS = 16  # each holds its textures, a few hundred MB
_calling = threading.Lock()


def judge(task: Task, qpos: np.ndarray, bodies: np.ndarray, fixtures: np.ndarray, predicates: list) -> list[bool]:
    """Return whether each predicate holds in this configuration. The fixtures' `bodies` have the poses [F, 7]."""
    with _calling:
        return _worker(task.fork).call("judge", task, qpos, bodies, fixtures, predicates)


def path(task: Task, mover: int, start: np.ndarray, steps: int) -> np.ndarray:
    """Return the poses [steps, 7] through which the task's moving object number `mover` is led from `start`."""
    with _calling:
        return _worker(task.fork).call("path", task, mover, start, steps)


@functools.cache  # it ends with this process
def _worker(fork: str) -> Worker:
    return Worker(f"{__name__}:ForkJudge", Path(fork))


class ForkJudge:
    """Runs in a process of its own."""

    def __init__(self, fork: Path) -> None:
        libero.import_fork(fork, opengl=False)
        self._env = functools.lru_cache(_KEPT_TASKS)(libero.make_env)

    def path(self, task: Task, mover: int, start: np.ndarray, steps: int) -> np.ndarray:
        """As the module's `path`."""
        return vla_arena.path(self._env(task).env, mover, start, steps)

    def judge(self, task: Task, qpos: np.ndarray, bodies: np.ndarray, fixtures: np.ndarray, predicates: list) -> Any:
        """As the module's `judge`."""
        env = self._env(task).env
        place_fixtures(env.sim.model._model, bodies, fixtures)
        env.sim.data.qpos[:] = qpos
        mujoco.mj_kinematics(env.sim.model._model, env.sim.data._data)
        mujoco.mj_collision(env.sim.model._model, env.sim.data._data)
        return libero.judge(env, predicates)
