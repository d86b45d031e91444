"""How far a command may take the arm from where it really is. The link and the guard each apply this.

A position is a pose [7] (metres, then a quaternion) or joint angles [n]. An offset is [6] (metres, then a rotation
vector, both in the base frame) or [n].
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from vla_rl.real import _rotations

SPEED_WINDOW = 0.25  # seconds over which the speed limit is an average


@dataclass(frozen=True)
class Limits:
    """`step` and `speed` have a number for each number of an offset."""

    cartesian: bool
    low: np.ndarray  # [3] or [n]
    high: np.ndarray
    step: np.ndarray
    speed: np.ndarray

    def offset(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return np.r_[end[:3] - start[:3], _rotations.between(start[3:], end[3:])] if self.cartesian else end - start

    def moved(self, start: np.ndarray, offset: np.ndarray) -> np.ndarray:
        if self.cartesian:
            return np.r_[start[:3] + offset[:3], _rotations.turned(start[3:], offset[3:])]
        return start + offset

    def lengths(self, offset: np.ndarray) -> np.ndarray:
        """For each number, the length of the translation, rotation or joint's move that it is part of."""
        return np.linalg.norm(offset.reshape(2, 3), axis=1).repeat(3) if self.cartesian else np.abs(offset)

    def shortened(self, offset: np.ndarray, most: np.ndarray) -> np.ndarray:
        lengths = self.lengths(offset)
        return offset * np.divide(most, lengths, out=np.ones(len(offset)), where=lengths > most)

    def escaped(self, position: np.ndarray) -> bool:
        """A controller overshoots, so the arm itself is allowed one step more than its targets are."""
        own, margin = position[: len(self.low)], self.step[: len(self.low)]
        return bool((own < self.low - margin).any() or (own > self.high + margin).any())


class Limiter:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._past: deque[tuple[float, np.ndarray]] = deque()

    def measure(self, now: float, position: np.ndarray) -> None:
        self._past.append((now, position))
        while len(self._past) > 1 and self._past[1][0] <= now - SPEED_WINDOW:
            self._past.popleft()

    def limit(self, target: np.ndarray) -> np.ndarray:
        """Toward the nearest allowed point, by no more than a step, nor than is left of this window's distance."""
        limits, here = self._limits, self._past[-1][1]
        inside = target.copy()
        inside[: len(limits.low)] = target[: len(limits.low)].clip(limits.low, limits.high)
        left = limits.speed * SPEED_WINDOW - self._farthest()
        return limits.moved(here, limits.shortened(limits.offset(here, inside), left.clip(0, limits.step)))

    def _farthest(self) -> np.ndarray:
        """From here to anywhere in the window, as `lengths` counts. A path's length would add up a sensor's noise."""
        past = np.array([position for _, position in self._past])
        if not self._limits.cartesian:
            return np.abs(past - past[-1]).max(0)
        angle = 2 * np.arccos(min(np.abs(past[:, 3:] @ past[-1, 3:]).min(), 1))
        return np.repeat([np.linalg.norm(past[:, :3] - past[-1, :3], axis=1).max(), angle], 3)
