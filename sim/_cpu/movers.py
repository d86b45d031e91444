"""VLA-Arena's objects that move by themselves. Each is pulled, by a soft weld, along a path that the fork's code gives.

Their state is [M, 9]: the pose at which each path began, the steps taken along it, and 1 once it has been stopped.
"""

import functools

import numpy as np

from vla_rl.sim import _goals
from vla_rl.sim._official import fork
from vla_rl.sim._scenes.physics import Simulator
from vla_rl.sim.tasks import Task

_STEPS = 7
_STOPPED = 8
_BLOCK = 1024  # steps of a path that are asked for at a time


def at_start(sim: Simulator, qpos: np.ndarray) -> np.ndarray:
    """Return the state of the scene's movers, if it has any, where `qpos` has them."""
    movers = sim.meta.get("movers", ())
    return np.reshape([[*qpos[mover["qpos"] :][:7], 0, 0] for mover in movers], (-1, _STOPPED + 1))


def lead(sim: Simulator, state: np.ndarray, welds: np.ndarray) -> None:
    """Take a step along each path, and aim the welds there."""
    state[:, _STEPS] += 1 - state[:, _STOPPED]
    for index, own in enumerate(state):
        step = int(own[_STEPS])
        path = _path(sim.task, index, own[:_STEPS].tobytes(), _BLOCK * (step // _BLOCK + 1))
        welds["target"][index] = path[step - 1]


def stop_touched(sim: Simulator, state: np.ndarray, checker: _goals.GoalChecker) -> None:
    """A mover stays where it is once it has met something that the task charges for."""
    for mover, own in zip(sim.meta.get("movers", ()), state, strict=True):
        others = [checker.entities[name] for name in mover["stopped_by"]]
        others += [_goals.LEFT_FINGER, _goals.RIGHT_FINGER] * mover["stopped_by_fingers"]
        if checker.touching[checker.entities[mover["name"]], others].any():
            own[_STOPPED] = 1


@functools.lru_cache(256)
def _path(task: Task, mover: int, start_bytes: bytes, steps: int) -> np.ndarray:
    return fork.path(task, mover, np.frombuffer(start_bytes), steps)
