"""MuJoCo instances, lent out to rows. A row is only a few arrays, so memory follows threads, not the batch size."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import mujoco
import numpy as np

from vla_rl.sim._scenes.bundle import Bundle


def fixture_bodies(meta: dict) -> np.ndarray:
    """Return the ids [F] of the fixtures' bodies. A fixture is an object that is fixed to the world."""
    return np.array([spec["body"] for spec in meta["objects"].values() if spec["qpos"] is None], dtype=np.int64)


def place_fixtures(model: mujoco.MjModel, bodies: np.ndarray, poses: np.ndarray) -> None:
    """Write the fixtures' poses [F, 7], position and quaternion wxyz, into `model`."""
    model.body_pos[bodies] = poses[:, :3]
    model.body_quat[bodies] = poses[:, 3:]


def fixture_poses(model: mujoco.MjModel, bodies: np.ndarray) -> np.ndarray:
    """Return the poses [F, 7] that the fixtures have in `model`."""
    return np.hstack([model.body_pos[bodies], model.body_quat[bodies]])


class Simulator:
    """A scene's MuJoCo data, and a model of its own, since fixture poses are written into that."""

    def __init__(self, bundle: Bundle) -> None:
        self.task = bundle.task
        self.meta = bundle.meta
        self.model = copy.copy(bundle.model)
        self.model.opt.jacobian = mujoco.mjtJacobian.mjJAC_SPARSE  # the same sums, without the zeros
        self.data = mujoco.MjData(self.model)
        self._fixtures = fixture_bodies(bundle.meta)
        self.unplaced_fixtures = fixture_poses(self.model, self._fixtures)

    def load(self, qpos: np.ndarray, fixtures: np.ndarray) -> None:
        """Load a configuration, and compute nothing."""
        if len(fixtures):
            place_fixtures(self.model, self._fixtures, fixtures)
        self.data.qpos[:] = qpos

    def pose(self, qpos: np.ndarray, fixtures: np.ndarray) -> None:
        """Load a configuration, and compute where every body, geom and site is."""
        self.load(qpos, fixtures)
        mujoco.mj_kinematics(self.model, self.data)


_idle: dict[int, list[Simulator]] = defaultdict(list)  # by `meta`, which tasks of the same physics share


@contextmanager
def simulator(bundle: Bundle) -> Iterator[Simulator]:
    """Borrow an instance. It holds whatever its last user left in it."""
    idle = _idle[id(bundle.meta)]
    try:
        sim = idle.pop()
    except IndexError:
        sim = Simulator(bundle)
    try:
        yield sim
    finally:
        idle.append(sim)
