"""What the expert asks of a scene: where things are, what touches what, and how high the clutter stands."""

import functools
import math
from typing import Any, NamedTuple

import mujoco
import numpy as np

from vla_rl.sim import _goals
from vla_rl.sim._jit import kernel
from vla_rl.sim._scenes.physics import Simulator

_compiled = kernel("_expert/scene.py", _nrt=True)

Term = dict[str, Any]  # one predicate of a goal; see `_official/export.py`
UP = np.array([0.0, 0.0, 1.0])
_CROWN_DEPTH = 0.005  # parts that reach this near to the top make up the crown
_ELBOW_LAG = 0.2  # s: about how long the arm takes to stop
_FINGER_LAG = 0.1  # s: a finger's damping over its servo's stiffness


class Box(NamedTuple):
    """An axis-aligned box."""

    low: np.ndarray
    high: np.ndarray

    @property
    def centre(self) -> np.ndarray:
        """Its middle."""
        return (self.low + self.high) / 2

    @property
    def half(self) -> np.ndarray:
        """Its half sizes."""
        return (self.high - self.low) / 2


class Pose(NamedTuple):
    """A body's place in the world."""

    position: np.ndarray
    frame: np.ndarray  # [3, 3]: its axes, as columns


class Shape(NamedTuple):
    """One moving body's collision geometry, in its own frame."""

    parts: list[Box]
    whole: Box
    crown: Box  # around the parts that reach the top: a rim, a lid's knob, a ridge


class Scene:
    """A view of one simulator. `load` a state before asking anything."""

    def __init__(self, sim: Simulator, meta: dict[str, Any]) -> None:
        self._sim = sim
        self.model = sim.model
        self.data = sim.data
        self.meta = meta
        self._checker = _goals.GoalChecker(meta, sim.model, sim.data)
        self._entities = self._checker.entities
        # These three are views of MuJoCo's data, so they follow each `load`.
        self.hand = sim.data.site_xpos[meta["grip_site"]]  # between the fingertips
        self.hand_frame = sim.data.site_xmat[meta["grip_site"]].reshape(3, 3)  # fingers close along x, point along z
        self.base = sim.data.body("robot0_base").xpos
        self.shape = functools.cache(self._shape)

    def load(self, state: np.ndarray, fixtures: np.ndarray) -> None:
        """Take on a row's `sim_state` and `fixtures`, and find the contacts and what holds of the goal."""
        qpos = state[1 : 1 + self.model.nq]
        qvel = state[1 + self.model.nq :]
        self._sim.load(qpos, fixtures)
        mujoco.mj_fwdPosition(self.model, self.data)
        self._checker.check(self._checker.new_memory(), np.zeros(_goals.REPORT_SIZE))
        self.elbow = float(self.data.qpos[3] + _ELBOW_LAG * qvel[3])  # the angle that it is heading for
        self.opening = float(self.data.qpos[7])  # of one finger, from the middle
        self.commanded_opening = float(np.dot(self.data.qpos[7:9] + _FINGER_LAG * qvel[7:9], [0.5, -0.5]))
        self._frames = self.data.geom_xmat.reshape(-1, 3, 3)
        self._centres, self._halves = _enclose(self.data.geom_xpos, self._frames, self.model.geom_aabb)

    def met(self, term: Term) -> bool:
        """Return whether a term of the goal holds."""
        return bool(self._checker.values[self.meta["goal"].index(term)] == 1)

    def fingers_on(self, name: str) -> int:
        """Return how many fingers touch the object."""
        return int(self._checker.touching[self._entities[name], _goals.LEFT_FINGER : _goals.RIGHT_FINGER + 1].sum())

    def holds(self, name: str) -> bool:
        """Return whether both fingers touch the object."""
        return self.fingers_on(name) == 2

    def rests(self, name: str) -> bool:
        """Return whether the object touches anything but the robot."""
        touched = self._checker.touching[self._entities[name]]
        return bool(touched[_goals.ARENA] or touched[_goals.FIRST_OBJECT :].any())

    def is_movable(self, name: str) -> bool:
        """Return whether it is an object, not a fixture."""
        return self.meta["objects"][name]["qpos"] is not None

    def body(self, name: str) -> int:
        """Return the id of the object's root body."""
        return self.meta["objects"][name]["body"]

    def pose(self, body: int) -> Pose:
        """Return where a body is."""
        return Pose(self.data.xpos[body], self.data.xmat[body].reshape(3, 3))

    def box(self, name: str) -> Box:
        """Return the box around an object, along the axes of the world."""
        own = self._checker.owners == self._entities[name]
        return Box((self._centres[own] - self._halves[own]).min(0), (self._centres[own] + self._halves[own]).max(0))

    def heights(self, points: np.ndarray, margin: float, ignore: str | None = None) -> np.ndarray:
        """Return the height of the objects and fixtures within `margin` of the vertical through each point, or -inf."""
        owners = self._checker.owners
        ignored = self._entities[ignore] if ignore else -1
        geoms = np.flatnonzero((owners >= _goals.FIRST_OBJECT) & (owners != ignored))
        flat = np.ascontiguousarray(points[..., :2]).reshape(-1, 2)
        tops = _heights(flat, margin, geoms, self._centres, self._halves, self._frames, self.model.geom_aabb)
        return tops.reshape(points.shape[:-1])

    def _shape(self, body: int) -> Shape:
        model = self.model
        position, frame = self.pose(body)
        own = (model.body_weldid[model.geom_bodyid] == body) & (self._checker.owners >= _goals.FIRST_OBJECT)
        offsets = (self.data.geom_xpos[own] - position) @ frame
        centres, halves = _enclose(offsets, frame.T @ self._frames[own], model.geom_aabb[own])
        lows, highs = np.round([centres - halves, centres + halves], 9)  # the same in whichever pose it is first seen
        top = highs[:, 2] > highs[:, 2].max() - _CROWN_DEPTH
        parts = [Box(low, high) for low, high in zip(lows, highs, strict=True)]
        return Shape(parts, Box(lows.min(0), highs.max(0)), Box(lows[top].min(0), highs[top].max(0)))


@functools.cache
def scene_of(sim: Simulator, decoy: str | None = None) -> Scene:
    """Return the view of `sim`. With a `decoy`, the goal is to put that object where the first one belongs."""
    if decoy is None:
        return Scene(sim, sim.meta)
    first = next(term for term in sim.meta["goal"] if "object" in term)
    return Scene(sim, sim.meta | {"goal": [first | {"object": decoy}]})


def _enclose(positions: np.ndarray, frames: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres and half sizes of axis-aligned boxes around geoms."""
    centres = positions + np.einsum("gij,gj->gi", frames, bounds[:, :3])
    return centres, np.einsum("gij,gj->gi", np.abs(frames), bounds[:, 3:])


@_compiled
def _heights(
    points: np.ndarray,
    margin: float,
    geoms: np.ndarray,
    centres: np.ndarray,
    halves: np.ndarray,
    frames: np.ndarray,
    bounds: np.ndarray,
) -> np.ndarray:
    """Cut each vertical with the three slabs of each geom's own box, widened sideways by `margin`."""
    tops = np.full(len(points), -np.inf)
    for geom in geoms:
        for index in range(len(points)):
            x = points[index, 0] - centres[geom, 0]
            y = points[index, 1] - centres[geom, 1]
            if abs(x) > halves[geom, 0] + margin or abs(y) > halves[geom, 1] + margin:
                continue
            low = -halves[geom, 2]  # the part of the vertical that lies in every slab so far
            high = halves[geom, 2]
            for axis in range(3):
                across = x * frames[geom, 0, axis] + y * frames[geom, 1, axis]
                slope = frames[geom, 2, axis]
                half = bounds[geom, 3 + axis] + margin * math.sqrt(max(1 - slope * slope, 0.0))
                slope = math.copysign(max(abs(slope), 1e-9), slope)
                low = max(low, -across / slope - half / abs(slope))
                high = min(high, -across / slope + half / abs(slope))
            if low <= high:
                tops[index] = max(tops[index], centres[geom, 2] + high)
    return tops
