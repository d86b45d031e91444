"""A row's whole state, as one vector on the device. A world is only lent to a row, for one control step at a time."""

import numpy as np
import warp as wp

from vla_rl.sim import _goals
from vla_rl.sim._cpu import controller
from vla_rl.sim._cpu.row import Snapshot
from vla_rl.sim._engine import Reading
from vla_rl.sim._scenes.bundle import Bundle
from vla_rl.sim._scenes.physics import fixture_bodies

# The offsets of a record's first parts. `Offsets` has those that follow qpos.
ALLOWED = 0  # how many actions the row may run in this call
STEPS = 1  # how many it has run
SUCCESS = 2
DIVERGED = 3
TIME = 4
REPORT = 5
CONTROLLER = REPORT + _goals.REPORT_SIZE
QPOS = CONTROLLER + controller.MEMORY_SIZE


@wp.struct
class Offsets:
    """Where the parts begin whose place depends on the scene. They mean what they do in a `Snapshot`."""

    qvel: int
    warm_start: int
    sensed_qpos: int
    sensed_fingers: int
    previous_qpos: int
    fixtures: int
    goal_memory: int
    end: int


def offsets_of(bundle: Bundle) -> Offsets:
    """Return the offsets in the record of a row that plays this scene."""
    model = bundle.model
    most_terms = 2 * len(bundle.meta["goal"])  # each may bring a lid
    entities = _goals.FIRST_OBJECT + len(bundle.meta["objects"])
    offsets = Offsets()
    offsets.qvel = QPOS + model.nq
    offsets.warm_start = offsets.qvel + model.nv
    offsets.sensed_qpos = offsets.warm_start + model.nv
    offsets.sensed_fingers = offsets.sensed_qpos + model.nq
    offsets.previous_qpos = offsets.sensed_fingers + 2
    offsets.fixtures = offsets.previous_qpos + model.nq
    offsets.goal_memory = offsets.fixtures + 7 * len(fixture_bodies(bundle.meta))
    offsets.end = offsets.goal_memory + 3 * (most_terms + entities)
    return offsets


def pack(snapshot: Snapshot, width: int) -> np.ndarray:
    """Return the snapshot as a record, padded to `width` numbers."""
    parts = [
        np.array([0, 0, snapshot.success, snapshot.diverged, snapshot.time]),
        snapshot.report,
        snapshot.controller,
        snapshot.qpos,
        snapshot.qvel,
        snapshot.warm_start,
        snapshot.sensed,
        snapshot.previous_qpos,
        snapshot.fixtures.ravel(),
        snapshot.goal_memory.ravel(),
    ]
    record = np.concatenate(parts, dtype=np.float32)
    return np.pad(record, (0, width - len(record)))


def unpack(record: np.ndarray, offsets: Offsets) -> Reading:
    """Return the record as a reading. The arm's state and the frames stay on the device, so they are left empty."""
    return Reading(
        state=np.empty(0),
        frames=np.empty(0),
        sim_state=np.concatenate([record[TIME : TIME + 1], record[QPOS : offsets.warm_start]]),
        fixtures=record[offsets.fixtures : offsets.goal_memory].reshape(-1, 7),
        report=record[REPORT:CONTROLLER],
        steps=int(record[STEPS]),
        success=bool(record[SUCCESS]),
        diverged=bool(record[DIVERGED]),
    )


@wp.func
def vector_at(record: wp.array[float], first: int) -> wp.vec3:
    """Return the three numbers from `first` on."""
    return wp.vec3(record[first], record[first + 1], record[first + 2])


@wp.func
def put_vector(record: wp.array[float], first: int, vector: wp.vec3) -> None:
    """Write the three numbers from `first` on."""
    for axis in range(3):
        record[first + axis] = vector[axis]


@wp.func
def matrix_of(quat: wp.quat) -> wp.mat33:
    """Return the rotation matrix. MuJoCo Warp keeps w first, in a type whose own functions expect it last."""
    return wp.quat_to_matrix(wp.quat(quat[1], quat[2], quat[3], quat[0]))
