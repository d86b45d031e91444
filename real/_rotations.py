"""Unit quaternions as x, y, z, w, the order of ROS. The guard uses these, and a robot's computer may have no SciPy."""

import math

import numpy as np


def from_vector(vector: np.ndarray) -> np.ndarray:
    angle = float(np.linalg.norm(vector))
    return np.append(vector * np.sinc(angle / (2 * math.pi)) / 2, math.cos(angle / 2))


def to_vector(quat: np.ndarray) -> np.ndarray:
    """The axis times the angle, which passes pi where w is negative."""
    sine = float(np.linalg.norm(quat[:3]))
    return quat[:3] * (2 * math.atan2(sine, quat[3]) / sine if sine else 0.0)


def turned(quat: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """By a rotation vector in the base frame."""
    return _product(from_vector(vector), quat)


def between(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The shortest rotation vector, in the base frame, that turns `start` into `end`."""
    turn = _product(end, start * [-1, -1, -1, 1])
    return to_vector(-turn if turn[3] < 0 else turn)


def _product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    (a, b, c, d), (x, y, z, w) = first.tolist(), second.tolist()
    vector = [d * x + a * w + b * z - c * y, d * y + b * w + c * x - a * z, d * z + c * w + a * y - b * x]
    return np.array([*vector, d * w - a * x - b * y - c * z])
