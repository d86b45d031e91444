"""Where LIBERO-Plus puts the arm and the camera."""

import numpy as np

_PIVOT = np.array([0, 0, 0.8])  # m; the camera orbits it and backs away from it, in every scene
_ARMS = 500  # a hundred at each distance from the usual home pose
_ARM_STEP = 0.1  # rad, over all joints


def home_offset(arm: int) -> np.ndarray:
    """Return what is added to the seven joints of the usual home pose, in radians."""
    direction = np.random.RandomState(42).randn(_ARMS, 7)[arm - 1]
    return direction / np.linalg.norm(direction) * _ARM_STEP * ((arm + 99) // 100)


def moved_camera(position: np.ndarray, quat: np.ndarray, view: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the camera's offset in the world, and its turn as a rotation vector in its own frame. `quat` is wxyz."""
    from scipy.spatial.transform import Rotation

    around, up, percent, pan, tilt = view
    orbit = Rotation.from_euler("yz", [-up, around], degrees=True)
    moved = _PIVOT + orbit.apply(position - _PIVOT) * percent / 100
    usual = Rotation.from_quat(np.roll(quat, -1))
    turned = Rotation.from_euler("zy", [pan, -tilt], degrees=True) * orbit * usual
    return moved - position, (usual.inv() * turned).as_rotvec()
