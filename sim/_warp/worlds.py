"""Many copies of one scene in MuJoCo Warp, and a control step on them as one captured graph."""

import copy
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp

from vla_rl._support.errors import UserError
from vla_rl.sim import _goals
from vla_rl.sim._bundle import Bundle
from vla_rl.sim._physics import fixture_bodies
from vla_rl.sim._stepping import OBSERVED_SUBSTEP, SUBSTEPS
from vla_rl.sim._warp import controller, goals
from vla_rl.sim._warp.record import (
    ALLOWED,
    DIVERGED,
    QPOS,
    STEPS,
    SUCCESS,
    TIME,
    Layout,
    layout_of,
    matrix_of,
    vector_at,
)

wp.set_module_options({"enable_backward": False})
_FLAGS = mjw.OverflowType
_BAD_ACCELERATION = int(_FLAGS.BADQACC)
_DROPPED = int(_FLAGS.NEFC | _FLAGS.NJMAX_NNZ | _FLAGS.BROADPHASE | _FLAGS.NARROWPHASE | _FLAGS.CCD)
_LIMIT = 1e10  # MuJoCo's own bound for a diverged state


class Worlds:
    """`records` [rows, width] and `actions` [rows, 7] are the engine's. World w plays row `rows[w]`."""

    def __init__(self, bundle: Bundle, count: int, max_contacts: int, records: wp.array, actions: wp.array) -> None:
        self.bundle, self.count, self.layout, self._max_contacts = bundle, count, layout_of(bundle), max_contacts
        host, meta = copy.copy(bundle.model), bundle.meta
        host.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_NATIVECCD)  # boxes collide as boxes, as in 3.3.2
        self.model = mjw.put_model(host, {"body_pos": count, "body_quat": count})
        self.model.opt.warn_overflow = False  # `check` raises instead
        self.data = mjw.make_data(host, count, nconmax=max_contacts, njmax=int(host.geom_condim.max()) * max_contacts)
        self.rows, self._used, self._dropped = wp.zeros(count, int), wp.zeros(1, int), wp.zeros(1, int)
        self._records, self._actions, self.own = records, actions, wp.zeros((count, records.shape[1]))
        self._fixtures = wp.array(fixture_bodies(meta), int)
        self._fixed_geoms = wp.array(np.flatnonzero(host.body_weldid[host.geom_bodyid] == 0), int)
        tables = _goals.Judge(meta, host, mujoco.MjData(host))
        self.judge = goals.Judge(tables, meta["grip_site"], self.layout.goal_memory, self.data)
        self._graph: Any = None

    def assign(self, rows: list[int]) -> None:
        """Spare worlds repeat those rows, and are not written back."""
        self.rows.assign(np.resize(np.array(rows, np.int32), self.count))
        self._used.fill_(len(rows))

    def step(self) -> None:
        if self._graph is None:
            with wp.ScopedCapture() as capture:
                self._control_step()
            self._graph = capture.graph
        wp.capture_launch(self._graph)

    def check(self) -> None:
        if self._dropped.numpy()[0]:
            self._dropped.zero_()
            raise UserError(
                f"{self.bundle.task.name} has more contacts than max_contacts={self._max_contacts} has room for, so "
                f"its rows were not moved. Set env.max_contacts={2 * self._max_contacts}."
            )

    def pose(self, first: int) -> None:
        """Load each world's record, with the qpos that begins at `first`, and place every body, geom and site."""
        model, data = self.model, self.data
        motion = [data.qpos, data.qvel, data.qacc_warmstart, data.overflow, model.body_pos, model.body_quat]
        wp.launch(_load, self.count, [self.layout, first, self._fixtures, self.rows, self._records, self.own, *motion])
        mjw.kinematics(model, data)
        shapes = [model.geom_bodyid, model.geom_pos, model.geom_quat, data.xpos, data.xquat]
        places = [data.geom_xpos, data.geom_xquat]
        wp.launch(_place_fixed_geoms, (self.count, len(self._fixed_geoms)), [self._fixed_geoms, *shapes, *places])

    def _control_step(self) -> None:
        model, data, site = self.model, self.data, self.bundle.meta["grip_site"]
        root = int(self.bundle.model.body_rootid[self.bundle.meta["hand_body"]])
        arm = [
            data.qpos,
            data.qvel,
            data.M,
            data.qfrc_bias,
            data.cdof,
            data.subtree_com,
            data.site_xpos,
            data.site_xquat,
        ]
        self.pose(QPOS)
        for substep in range(SUBSTEPS):
            mjw.step1(model, data)
            wanted = [substep == 0, site, root, self.rows, self._actions]
            wp.launch(controller.control, self.count, [*wanted, *arm, self.own, data.ctrl])
            if substep == OBSERVED_SUBSTEP:  # see _stepping.control_step
                wp.launch(_note, (self.count, model.nq), [data.qpos, 0, self.layout.seen, self.own])
            mjw.step2(model, data)
            if substep == OBSERVED_SUBSTEP:
                wp.launch(_note, (self.count, 2), [data.qpos, 7, self.layout.knobs - 2, self.own])
        self.judge(self.own)
        wp.launch(_note_overflow, self.count, [data.overflow, data.qvel, self._dropped])
        motion = [data.qpos, data.qvel, data.qacc_warmstart, data.overflow]
        seconds = SUBSTEPS * self.bundle.model.opt.timestep
        kept = [self._used, self._dropped, self.rows, self.own, self._records]
        wp.launch(_store, self.count, [self.layout, seconds, *motion, *kept])


@wp.kernel
def _load(
    layout: Layout,
    first: int,
    fixtures: wp.array[int],
    rows: wp.array[int],
    records: wp.array2d[float],
    own: wp.array2d[float],
    qpos: wp.array2d[float],
    qvel: wp.array2d[float],
    warm_start: wp.array2d[float],
    flags: wp.array[int],
    body_pos: wp.array2d[wp.vec3],
    body_quat: wp.array2d[wp.quat],
) -> None:
    world = wp.tid()
    record = records[rows[world]]
    flags[world] = 0
    for i in range(layout.end):
        own[world, i] = record[i]
    for i in range(qpos.shape[1]):
        qpos[world, i] = record[first + i]
        own[world, layout.knobs + i] = record[QPOS + i]
    for i in range(qvel.shape[1]):
        qvel[world, i] = record[layout.qvel + i]
        warm_start[world, i] = record[layout.warm_start + i]
    for i in range(fixtures.shape[0]):
        at = layout.fixtures + 7 * i
        body_pos[world, fixtures[i]] = vector_at(record, at)
        body_quat[world, fixtures[i]] = wp.quat(record[at + 3], record[at + 4], record[at + 5], record[at + 6])


@wp.kernel
def _place_fixed_geoms(
    geoms: wp.array[int],
    bodies: wp.array[int],
    local_pos: wp.array2d[wp.vec3],
    local_quat: wp.array2d[wp.quat],
    body_pos: wp.array2d[wp.vec3],
    body_quat: wp.array2d[wp.quat],
    geom_pos: wp.array2d[wp.vec3],
    geom_quat: wp.array2d[wp.quat],
) -> None:
    """MuJoCo Warp places these only once, so a fixture would look moved and collide where it was."""
    world, index = wp.tid()
    geom = geoms[index]
    turn = matrix_of(body_quat[world, bodies[geom]])
    geom_pos[world, geom] = body_pos[world, bodies[geom]] + turn * local_pos[0, geom]
    quat = wp.quat_from_matrix(turn * matrix_of(local_quat[0, geom]))
    geom_quat[world, geom] = wp.quat(quat[3], quat[0], quat[1], quat[2])


@wp.kernel
def _note(qpos: wp.array2d[float], source: int, target: int, own: wp.array2d[float]) -> None:
    world, i = wp.tid()
    own[world, target + i] = qpos[world, source + i]


@wp.kernel
def _note_overflow(flags: wp.array[int], qvel: wp.array2d[float], dropped: wp.array[int]) -> None:
    """A world that has blown up touches everything, and more room would not help it."""
    world = wp.tid()
    if (flags[world] & _DROPPED) != 0 and _sound(qvel[world]):
        dropped[0] = 1


@wp.kernel
def _store(
    layout: Layout,
    seconds: float,
    qpos: wp.array2d[float],
    qvel: wp.array2d[float],
    warm_start: wp.array2d[float],
    flags: wp.array[int],
    used: wp.array[int],
    dropped: wp.array[int],
    rows: wp.array[int],
    own: wp.array2d[float],
    records: wp.array2d[float],
) -> None:
    world = wp.tid()
    record = records[rows[world]]
    ended = record[STEPS] >= record[ALLOWED] or record[SUCCESS] + record[DIVERGED] > 0.0
    if world >= used[0] or ended or dropped[0] != 0:
        return
    if (flags[world] & (_BAD_ACCELERATION | _DROPPED)) != 0 or not (_sound(qpos[world]) and _sound(qvel[world])):
        record[DIVERGED] = 1.0  # it keeps its last sound state
    else:
        for i in range(layout.end):
            record[i] = own[world, i]
        for i in range(qpos.shape[1]):
            record[QPOS + i] = qpos[world, i]
        for i in range(qvel.shape[1]):
            record[layout.qvel + i] = qvel[world, i]
            record[layout.warm_start + i] = warm_start[world, i]
        record[TIME] += seconds
    record[STEPS] += 1.0


@wp.func
def _sound(values: wp.array[float]) -> bool:
    for i in range(values.shape[0]):  # noqa: SIM110 - Warp has no generators
        if not wp.abs(values[i]) < _LIMIT:
            return False
    return True
