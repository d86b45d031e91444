"""Each object's and fixture's pose, by its name in the task file."""

import functools

import numpy as np

from vla_rl.sim._scenes.bundle import Bundle


def object_poses(bundle: Bundle, sim_state: np.ndarray, fixtures: np.ndarray) -> dict[str, np.ndarray]:
    """Return [7] for each name: the world position in metres, and the quaternion wxyz.

    No kinematics are needed. An object's free joint holds its world pose, and a fixture hangs from the world.
    """
    poses = np.concatenate([sim_state, fixtures.ravel()])[_pose_indices(bundle)]
    return dict(zip(bundle.meta["objects"], poses, strict=True))


@functools.cache
def _pose_indices(bundle: Bundle) -> np.ndarray:
    """Return [N, 7]: where each pose lies in a state (time, qpos, qvel) that is followed by the fixtures' poses."""
    next_fixture = 1 + bundle.model.nq + bundle.model.nv
    firsts = []
    for spec in bundle.meta["objects"].values():
        if spec["qpos"] is None:
            firsts.append(next_fixture)
            next_fixture += 7
        else:
            firsts.append(1 + spec["qpos"])
    return np.array(firsts, np.int64)[:, None] + np.arange(7)
