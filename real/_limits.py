"""Where an arm may be sent, and the geometry of its positions.

A position is a pose [7] (metres, then a quaternion) or joint angles [n]. An offset is [6] (metres, then a rotation
vector, both in the base frame) or [n].
"""

import functools
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vla_rl.real import _rotations

SPEED_WINDOW = 0.25  # seconds over which the speed limit is an average


@dataclass(frozen=True)
class Limits:
    """A profile's limits, and the geometry of positions and offsets."""

    cartesian: bool
    low: np.ndarray  # [3] or [n]: the workspace, or the joints' ranges
    high: np.ndarray
    step: np.ndarray  # [6] or [n], like an offset
    speed: np.ndarray  # likewise, in a second
    rotation: float  # radians that the hand may turn from its usual orientation
    axes: tuple[str, ...]  # a name for each number of an offset

    @functools.cached_property
    def unit(self) -> np.ndarray:
        """A small offset, by which noise and sag are judged: a millimetre, or five milliradians."""
        return np.repeat([1e-3, 5e-3], 3) if self.cartesian else np.full(len(self.step), 5e-3)

    @property
    def position_size(self) -> int:
        """How many numbers a position has."""
        return 7 if self.cartesian else len(self.step)

    def offset(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Return the offset that leads from one position to another."""
        if self.cartesian:
            return np.concatenate([end[:3] - start[:3], _rotations.between(start[3:], end[3:])])
        return end - start

    def moved(self, start: np.ndarray, offset: np.ndarray) -> np.ndarray:
        """Return the position that an offset leads to."""
        if self.cartesian:
            return np.concatenate([start[:3] + offset[:3], _rotations.turned(start[3:], offset[3:])])
        return start + offset

    def lengths(self, offset: np.ndarray) -> np.ndarray:
        """Return, for each number, the length of the translation, rotation or joint's move that it is part of."""
        if self.cartesian:
            return np.linalg.norm(offset.reshape(2, 3), axis=1).repeat(3)
        return np.abs(offset)

    def distances(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Return the `lengths` of the offset between two positions."""
        return self.lengths(self.offset(start, end))

    def shortened(self, offset: np.ndarray, most: np.ndarray) -> np.ndarray:
        """Return the offset with each of its `lengths` cut to `most`."""
        lengths = self.lengths(offset)
        return offset * np.divide(most, lengths, out=np.ones(len(offset)), where=lengths > most)

    def clipped(self, position: np.ndarray) -> np.ndarray:
        """Return the nearest position within the workspace, or within the joints' ranges."""
        bounded = len(self.low)
        inside = position.copy()
        inside[:bounded] = position[:bounded].clip(self.low, self.high)
        return inside

    def escape(self, position: np.ndarray) -> str | None:
        """Return how the arm is outside, if it is. A controller overshoots, so it has one step more than targets."""
        bounded = len(self.low)
        outside = np.abs(position - self.clipped(position))[:bounded] > self.step[:bounded]
        if not outside.any():
            return None
        axis = int(outside.argmax())
        return f"{self.axes[axis]} is {position[axis]:.3f}, not from {self.low[axis]:g} to {self.high[axis]:g}"

    def describe(self, offset: np.ndarray) -> str:
        """Return an offset's greatest part in words, such as "-12 mm along z"."""
        axis = int(np.abs(offset / self.unit).argmax())
        if self.cartesian and axis < 3:
            return f"{1000 * offset[axis]:+.0f} mm along {self.axes[axis]}"
        return f"{offset[axis]:+.3f} rad in {self.axes[axis]}"


class _Visit(NamedTuple):
    time: float
    position: np.ndarray


class Trail:
    """The positions of the last `SPEED_WINDOW` seconds."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._visits: deque[_Visit] = deque()

    @property
    def latest(self) -> np.ndarray:
        """The newest position."""
        return self._visits[-1].position

    @property
    def earliest(self) -> np.ndarray:
        """The oldest position."""
        return self._visits[0].position

    @property
    def seconds(self) -> float:
        """The time between the two."""
        return self._visits[-1].time - self._visits[0].time

    def add(self, now: float, position: np.ndarray) -> None:
        """Note a position, and forget those before the one that held when the window began."""
        self._visits.append(_Visit(now, position))
        while len(self._visits) > 1 and self._visits[1].time <= now - SPEED_WINDOW:
            self._visits.popleft()

    def reach(self) -> np.ndarray:
        """Return the greatest distances from the newest position to any other.

        The path's length would add up a sensor's noise.
        """
        past = np.array([visit.position for visit in self._visits])
        if not self._limits.cartesian:
            return np.abs(past - self.latest).max(0)
        metres = np.linalg.norm(past[:, :3] - self.latest[:3], axis=1).max()
        cosine = np.abs(past[:, 3:] @ self.latest[3:]).min()
        radians = 2 * np.arccos(min(cosine, 1))
        return np.repeat([metres, radians], 3)
