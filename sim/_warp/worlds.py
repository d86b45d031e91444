"""Many copies of one scene in MuJoCo Warp, and a control step on them as one captured graph."""

import copy
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp

from vla_rl._support.errors import UserError
from vla_rl.sim import _goals
from vla_rl.sim._cpu.stepping import DIVERGED_ABOVE, OBSERVED_SUBSTEP, SUBSTEPS
from vla_rl.sim._scenes.bundle import Bundle
from vla_rl.sim._scenes.physics import fixture_bodies
from vla_rl.sim._warp import controller, goals
from vla_rl.sim._warp.record import (
    ALLOWED,
    DIVERGED,
    QPOS,
    STEPS,
    SUCCESS,
    TIME,
    Offsets,
    matrix_of,
    offsets_of,
    vector_at,
)

wp.set_module_options({"enable_backward": False})
_FLAGS = mjw.OverflowType
_BAD_ACCELERATION = int(_FLAGS.BADQACC)
_DROPPED = int(_FLAGS.NEFC | _FLAGS.NJMAX_NNZ | _FLAGS.BROADPHASE | _FLAGS.NARROWPHASE | _FLAGS.CCD)


class Worlds:
    """`count` copies of one scene. World w plays row `rows[w]`, on its own copy of that row's record.

    `row_records` [B, width] and `actions` [B, 7] are the engine's.
    """

    def __init__(self, bundle: Bundle, count: int, max_contacts: int, row_records: wp.array, actions: wp.array) -> None:
        self.bundle = bundle
        self.count = count
        self.offsets = offsets_of(bundle)
        self.rows = wp.zeros(count, int)
        self.records = wp.zeros((count, row_records.shape[1]))
        self._row_records = row_records
        self._actions = actions
        self._max_contacts = max_contacts
        self._used = wp.zeros(1, int)  # how many worlds play a row of their own
        self._dropped = wp.zeros(1, int)  # 1 once any world has had no room for a contact
        self._graph: Any = None

        host = copy.copy(bundle.model)
        host.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_NATIVECCD)  # boxes collide as boxes, as in 3.3.2
        self.model = mjw.put_model(host, {"body_pos": count, "body_quat": count})  # each world has its own fixtures
        self.model.opt.warn_overflow = False  # `check_room` raises instead
        if wp.get_device().is_cuda:  # a graph cannot hold a loop before CUDA 12.4
            self.model.opt.graph_conditional = wp.is_conditional_graph_supported()
        self.data = mjw.make_data(host, count, nconmax=max_contacts, njmax=int(host.geom_condim.max()) * max_contacts)
        self._fixtures = wp.array(fixture_bodies(bundle.meta), int)
        self._fixed_geoms = wp.array(np.flatnonzero(host.body_weldid[host.geom_bodyid] == 0), int)
        tables = _goals.GoalChecker(bundle.meta, host, mujoco.MjData(host))
        self._checker = goals.GoalChecker(tables, bundle.meta["grip_site"], self.offsets.goal_memory, self.data)

    def assign(self, rows: list[int]) -> None:
        """Let the first worlds play `rows`. Spare worlds repeat them, and are not written back."""
        self.rows.assign(np.resize(np.array(rows, np.int32), self.count))
        self._used.fill_(len(rows))

    def step(self) -> None:
        """Queue one control step on the device. The first call captures its graph."""
        if self._graph is None:
            with wp.ScopedCapture() as capture:
                self._control_step()
            self._graph = capture.graph
        wp.capture_launch(self._graph)

    def check_room(self) -> None:
        """Wait for the device, and raise `UserError` if a step had no room for all its contacts."""
        if self._dropped.numpy()[0]:
            self._dropped.zero_()
            raise UserError(
                f"{self.bundle.task.name} has more contacts than max_contacts={self._max_contacts} has room for, so "
                f"its rows were not moved. Set env.max_contacts={2 * self._max_contacts}."
            )

    def check_goals_in_place(self) -> None:
        """Check each world's goal without moving it. The results are left in `records`."""
        self.pose(QPOS)
        mjw.forward(self.model, self.data)
        self._checker.check(self.records)

    def pose(self, first: int) -> None:
        """Load each world's record, with the qpos that begins at `first`, and place every body, geom and site."""
        model = self.model
        data = self.data
        sources = [self.offsets, first, self._fixtures, self.rows, self._row_records]
        motion = [data.qpos, data.qvel, data.qacc_warmstart, data.overflow]
        wp.launch(_load, self.count, [*sources, self.records, *motion, model.body_pos, model.body_quat])
        mjw.kinematics(model, data)
        geoms = [self._fixed_geoms, model.geom_bodyid, model.geom_pos, model.geom_quat]
        poses = [data.xpos, data.xquat, data.geom_xpos, data.geom_xquat]
        wp.launch(_place_fixed_geoms, (self.count, len(self._fixed_geoms)), [*geoms, *poses])

    def _control_step(self) -> None:
        model = self.model
        data = self.data
        self.pose(QPOS)
        for substep in range(SUBSTEPS):
            mjw.step1(model, data)
            self._control(first_substep=substep == 0)
            if substep == OBSERVED_SUBSTEP:  # see `_cpu.stepping.control_step`
                wp.launch(_copy_qpos, (self.count, model.nq), [data.qpos, 0, self.offsets.sensed_qpos, self.records])
            mjw.step2(model, data)
            if substep == OBSERVED_SUBSTEP:
                wp.launch(_copy_qpos, (self.count, 2), [data.qpos, 7, self.offsets.sensed_fingers, self.records])
        self._checker.check(self.records)
        wp.launch(_note_overflow, self.count, [data.overflow, data.qvel, self._dropped])
        seconds = SUBSTEPS * self.bundle.model.opt.timestep
        motion = [data.qpos, data.qvel, data.qacc_warmstart, data.overflow]
        bookkeeping = [self._used, self._dropped, self.rows, self.records, self._row_records]
        wp.launch(_store, self.count, [self.offsets, seconds, *motion, *bookkeeping])

    def _control(self, first_substep: bool) -> None:
        data = self.data
        meta = self.bundle.meta
        robot = int(self.bundle.model.body_rootid[meta["hand_body"]])
        command = [first_substep, meta["grip_site"], robot, self.rows, self._actions]
        dynamics = [data.qpos, data.qvel, data.M, data.qfrc_bias, data.cdof, data.subtree_com]
        sites = [data.site_xpos, data.site_xquat]
        wp.launch(controller.control, self.count, [*command, *dynamics, *sites, self.records, data.ctrl])


@wp.kernel
def _load(
    offsets: Offsets,
    first: int,
    fixtures: wp.array[int],
    rows: wp.array[int],
    row_records: wp.array2d[float],
    records: wp.array2d[float],
    qpos: wp.array2d[float],
    qvel: wp.array2d[float],
    warm_start: wp.array2d[float],
    flags: wp.array[int],
    body_pos: wp.array2d[wp.vec3],
    body_quat: wp.array2d[wp.quat],
) -> None:
    """Copy each world's record from its row, and give MuJoCo its state."""
    world = wp.tid()
    record = row_records[rows[world]]
    flags[world] = 0
    for i in range(offsets.end):
        records[world, i] = record[i]
    for i in range(qpos.shape[1]):
        qpos[world, i] = record[first + i]
        records[world, offsets.previous_qpos + i] = record[QPOS + i]
    for i in range(qvel.shape[1]):
        qvel[world, i] = record[offsets.qvel + i]
        warm_start[world, i] = record[offsets.warm_start + i]
    for i in range(fixtures.shape[0]):
        pose = offsets.fixtures + 7 * i
        body_pos[world, fixtures[i]] = vector_at(record, pose)
        body_quat[world, fixtures[i]] = wp.quat(record[pose + 3], record[pose + 4], record[pose + 5], record[pose + 6])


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
def _copy_qpos(qpos: wp.array2d[float], source: int, target: int, records: wp.array2d[float]) -> None:
    world, i = wp.tid()
    records[world, target + i] = qpos[world, source + i]


@wp.kernel
def _note_overflow(flags: wp.array[int], qvel: wp.array2d[float], dropped: wp.array[int]) -> None:
    """A world that has blown up touches everything, and more room would not help it."""
    world = wp.tid()
    if (flags[world] & _DROPPED) != 0 and _is_stable(qvel[world]):
        dropped[0] = 1


@wp.kernel
def _store(
    offsets: Offsets,
    seconds: float,
    qpos: wp.array2d[float],
    qvel: wp.array2d[float],
    warm_start: wp.array2d[float],
    flags: wp.array[int],
    used: wp.array[int],
    dropped: wp.array[int],
    rows: wp.array[int],
    records: wp.array2d[float],
    row_records: wp.array2d[float],
) -> None:
    """Write each world back to its row, unless that row's episode or chunk had ended."""
    world = wp.tid()
    record = row_records[rows[world]]
    ended = record[STEPS] >= record[ALLOWED] or record[SUCCESS] + record[DIVERGED] > 0.0
    if world >= used[0] or ended or dropped[0] != 0:
        return
    flagged = (flags[world] & (_BAD_ACCELERATION | _DROPPED)) != 0
    if flagged or not _is_stable(qpos[world]) or not _is_stable(qvel[world]):
        record[DIVERGED] = 1.0  # it keeps its last stable state
    else:
        for i in range(offsets.end):
            record[i] = records[world, i]
        for i in range(qpos.shape[1]):
            record[QPOS + i] = qpos[world, i]
        for i in range(qvel.shape[1]):
            record[offsets.qvel + i] = qvel[world, i]
            record[offsets.warm_start + i] = warm_start[world, i]
        record[TIME] += seconds
    record[STEPS] += 1.0


@wp.func
def _is_stable(values: wp.array[float]) -> bool:
    for i in range(values.shape[0]):  # noqa: SIM110 - Warp has no generators
        if not wp.abs(values[i]) < DIVERGED_ABOVE:
            return False
    return True
