"""A row's whole state, as one vector on the device. A world is only lent to a row, for one control step at a time."""

import numpy as np
import warp as wp

from vla_rl.sim import _controller, _goals
from vla_rl.sim._bundle import Bundle
from vla_rl.sim._cpu_engine import Snapshot
from vla_rl.sim._engine import Reading
from vla_rl.sim._physics import fixture_bodies

# ALLOWED and STEPS count within a call: how many actions the row may run, and how many it has.
ALLOWED, STEPS, SUCCESS, DIVERGED, TIME, REPORT = range(6)
CONTROLLER = REPORT + _goals.REPORT_SIZE
QPOS = CONTROLLER + _controller.STALE + 1
_SIZED = ("qvel", "warm_start", "seen", "knobs", "fixtures", "goal_memory")  # of `Snapshot`, in order after qpos


@wp.struct
class Layout:
    """Where the parts begin whose size depends on the scene."""

    qvel: int
    warm_start: int
    seen: int
    knobs: int
    fixtures: int
    goal_memory: int
    end: int


def layout_of(bundle: Bundle) -> Layout:
    model, meta = bundle.model, bundle.meta
    most_goal_rows = 2 * len(meta["goal"]) + _goals.FIRST_OBJECT + len(meta["objects"])
    sizes = [model.nq, model.nv, model.nv, model.nq + 2, model.nq, 7 * len(fixture_bodies(meta)), 3 * most_goal_rows]
    layout = Layout()
    for name, first in zip((*_SIZED, "end"), QPOS + np.cumsum(sizes), strict=True):
        setattr(layout, name, int(first))
    return layout


def pack(now: Snapshot, width: int) -> np.ndarray:
    parts = [getattr(now, name).ravel() for name in ("report", "controller", "qpos", *_SIZED)]
    record = np.concatenate([[0, 0, now.success, now.diverged, now.time], *parts], dtype=np.float32)
    return np.pad(record, (0, width - len(record)))


def unpack(record: np.ndarray, layout: Layout) -> Reading:
    """The arm's state and the frames stay on the device, so they are left empty."""
    return Reading(
        state=np.empty(0),
        frames=np.empty(0),
        sim_state=np.concatenate([record[TIME : TIME + 1], record[QPOS : layout.warm_start]]),
        fixtures=record[layout.fixtures : layout.goal_memory].reshape(-1, 7),
        report=record[REPORT:CONTROLLER],
        steps=int(record[STEPS]),
        success=bool(record[SUCCESS]),
        diverged=bool(record[DIVERGED]),
    )


@wp.func
def vector_at(record: wp.array[float], first: int) -> wp.vec3:
    return wp.vec3(record[first], record[first + 1], record[first + 2])


@wp.func
def put_vector(record: wp.array[float], first: int, vector: wp.vec3) -> None:
    for axis in range(3):
        record[first + axis] = vector[axis]


@wp.func
def matrix_of(quat: wp.quat) -> wp.mat33:
    """MuJoCo Warp keeps w first, in a type whose own functions expect it last."""
    return wp.quat_to_matrix(wp.quat(quat[1], quat[2], quat[3], quat[0]))
