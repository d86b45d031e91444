"""Unit quaternions as x, y, z, w, the order of ROS. The guard uses these, and a robot's computer may have no SciPy."""

import math

import numpy as np


def from_vector(vector: np.ndarray) -> np.ndarray:
    """Return the quaternion of a rotation vector, which is the axis times the angle."""
    angle = float(np.linalg.norm(vector))
    return np.append(vector * np.sinc(angle / (2 * math.pi)) / 2, math.cos(angle / 2))


def to_vector(quat: np.ndarray) -> np.ndarray:
    """Return the rotation vector of a quaternion. Its angle passes pi where w is negative."""
    sine = float(np.linalg.norm(quat[:3]))
    if sine == 0:
        return np.zeros(3)
    return quat[:3] * (2 * math.atan2(sine, quat[3]) / sine)


def turned(quat: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return `quat` turned by a rotation vector in the base frame."""
    return _product(from_vector(vector), quat)


def between(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the shortest rotation vector, in the base frame, that turns `start` into `end`."""
    inverse = start * [-1, -1, -1, 1]
    turn = _product(end, inverse)
    return to_vector(-turn if turn[3] < 0 else turn)


def is_unit(quat: np.ndarray) -> bool:
    """Return whether a quaternion's length is 1, to within rounding in a file or a message."""
    return bool(abs(np.linalg.norm(quat) - 1) <= 0.01)


def _product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    x1, y1, z1, w1 = first.tolist()
    x2, y2, z2, w2 = second.tolist()
    return np.array(
        [
            w1 * x2 + x1 * w2 + y1 * z2 - z1 * y2,
            w1 * y2 + y1 * w2 + z1 * x2 - x1 * z2,
            w1 * z2 + z1 * w2 + x1 * y2 - y1 * x2,
            w1 * w2 - x1 * x2 - y1 * y2 - z1 * z2,
        ]
    )
