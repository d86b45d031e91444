"""`sim/_goals.py` as kernels, on that module's own tables. It explains the rules; a test keeps the two alike."""

import mujoco_warp as mjw
import warp as wp

from vla_rl.sim import _goals as cpu
from vla_rl.sim._warp.record import REPORT, SUCCESS, matrix_of, put_vector, vector_at

wp.set_module_options({"enable_backward": False})


@wp.struct
class _Term:
    kind: int
    object: int
    body: int
    target: int
    target_body: int
    site: int
    joints: int
    lid: int
    qpos: wp.vec4i
    parts: wp.vec4i
    size: wp.vec3
    sign: float
    threshold: float
    required: int


@wp.struct
class _TermReport:
    value: float
    stage: int
    held: bool
    to_object: wp.vec3
    to_target: wp.vec3


@wp.struct
class _Scene:
    terms: wp.array[_Term]
    owners: wp.array[int]
    bystanders: wp.array[int]
    grip_site: int
    memory: int  # where the goal's memory begins in a record
    qpos: wp.array2d[float]
    body_pos: wp.array2d[wp.vec3]
    body_centre: wp.array2d[wp.vec3]
    site_pos: wp.array2d[wp.vec3]
    site_quat: wp.array2d[wp.quat]
    touching: wp.array3d[int]
    pressure: wp.array[float]  # N: what counts toward a hard contact
    reports: wp.array2d[_TermReport]


class GoalChecker:
    """A task's goal, bound to the data of many worlds. `memory` is where the goal's memory begins in a record."""

    def __init__(self, tables: cpu.GoalChecker, grip_site: int, memory: int, data: mjw.Data) -> None:
        terms = [_Term() for _ in tables.terms]
        for term, row in zip(terms, tables.terms, strict=True):
            for name in row.dtype.names:
                setattr(term, name, row[name].tolist())
        scene = _Scene()
        scene.terms = wp.array(terms, _Term)
        scene.owners = wp.array(tables.owners, int)
        scene.bystanders = wp.array(tables.bystanders, int)
        scene.grip_site = grip_site
        scene.memory = memory
        scene.qpos = data.qpos
        scene.body_pos = data.xpos
        scene.body_centre = data.xipos
        scene.site_pos = data.site_xpos
        scene.site_quat = data.site_xquat
        scene.touching = wp.zeros((data.nworld, *tables.touching.shape), int)
        scene.pressure = wp.zeros(data.nworld)
        scene.reports = wp.zeros((data.nworld, len(terms)), _TermReport)
        self._scene = scene
        self._data = data

    def check(self, records: wp.array) -> None:
        """Update each world's record, by the contacts and poses of MuJoCo's last pass."""
        data = self._data
        self._scene.touching.zero_()
        self._scene.pressure.zero_()
        contacts = [data.nacon, data.contact.worldid, data.contact.geom, data.contact.efc_address, data.efc.force]
        wp.launch(_note_contact, data.naconmax, [self._scene, *contacts])
        wp.launch(_check, data.nworld, [self._scene, records])


@wp.kernel
def _note_contact(
    scene: _Scene,
    count: wp.array[int],
    worlds: wp.array[int],
    pairs: wp.array[wp.vec2i],
    force_index: wp.array2d[int],
    forces: wp.array2d[float],
) -> None:
    index = wp.tid()
    if index >= count[0]:
        return
    world = worlds[index]
    a = scene.owners[pairs[index][0]]
    b = scene.owners[pairs[index][1]]
    scene.touching[world, a, b] = 1
    scene.touching[world, b, a] = 1
    a_is_robot = a >= cpu.ROBOT and a < cpu.FIRST_OBJECT
    b_is_robot = b >= cpu.ROBOT and b < cpu.FIRST_OBJECT
    if a_is_robot == b_is_robot or force_index[index, 0] < 0:
        return
    for each in range(scene.terms.shape[0]):
        term = scene.terms[each]
        if wp.where(term.joints > 0, term.target, term.object) == wp.where(a_is_robot, b, a):
            return
    wp.atomic_add(scene.pressure, world, forces[world, force_index[index, 0]])


@wp.kernel
def _check(scene: _Scene, records: wp.array2d[float]) -> None:
    """A start was checked when it was settled, so all that is learned at an episode's first call is known."""
    world = wp.tid()
    record = records[world]
    count = scene.terms.shape[0]
    if scene.pressure[world] > cpu.HARD_CONTACT_NEWTONS:
        record[REPORT + cpu.COST] += 1.0
    for entity in range(scene.bystanders.shape[0]):
        body = scene.bystanders[entity]
        origin = scene.memory + 3 * (count + entity)
        if body < 0 or wp.isinf(record[origin]):
            continue
        if wp.length(scene.body_pos[world, body] - vector_at(record, origin)) > cpu.DISTURBED_METRES:
            record[origin] = wp.inf
            record[REPORT + cpu.COST] += 1.0
    for index in range(count):
        term = scene.terms[index]
        memory = scene.memory + 3 * index
        if term.joints > 0:
            scene.reports[world, index] = _joint_progress(scene, world, term, record[memory + cpu.FIRST_GAP])
        else:
            scene.reports[world, index] = _placing_progress(scene, world, term, record, memory)
    _combine(scene, scene.reports[world], record)


@wp.func
def _combine(scene: _Scene, reports: wp.array[_TermReport], record: wp.array[float]) -> None:
    # In Warp, a local that a loop changes must be made by a call of its type.
    count = float(0)
    met = float(0)
    best_value = float(-1)
    reported = int(0)  # noqa: RUF046, UP018
    for index in range(scene.terms.shape[0]):
        term = scene.terms[index]
        value = float(reports[index].value)
        active = int(index)
        if term.required == 0 or (value == 1.0 and record[scene.memory + 3 * index + cpu.MET_AT_START] == 1.0):
            continue
        count += 1.0
        if value == 1.0:
            met += 1.0
            continue
        if term.lid >= 0 and record[scene.memory + 3 * wp.max(term.lid, 0) + cpu.FIRST_GAP] > 0.0:
            opened = wp.min(reports[term.lid].value / 0.9, 1.0)
            value = (opened + wp.where(opened > 0.75, 2.0 * value, 0.0)) / 3.0
            active = wp.where(opened > 0.75, index, term.lid)
        for other in range(scene.terms.shape[0]):
            its_lid = scene.terms[other].lid
            if term.kind == cpu.CLOSE and reports[other].value < 1.0 and its_lid >= 0:
                value = wp.where(scene.terms[its_lid].qpos[0] == term.qpos[0], 0.0, value)
        if value > best_value:
            best_value = value
            reported = active
    report = reports[reported]
    record[SUCCESS] = wp.where(met == count, 1.0, 0.0)
    record[REPORT + cpu.STAGE] = float(wp.where(met == count, cpu.DONE, report.stage))
    record[REPORT + cpu.PROGRESS] = wp.where(count > 0.0, (met + wp.max(best_value, 0.0)) / count, 1.0)
    record[REPORT + cpu.HELD] = wp.where(report.held, 1.0, 0.0)
    put_vector(record, REPORT + cpu.TO_OBJECT, report.to_object)
    put_vector(record, REPORT + cpu.TO_TARGET, report.to_target)


@wp.func
def _placing_progress(scene: _Scene, world: int, term: _Term, record: wp.array[float], memory: int) -> _TermReport:
    target = wp.where(
        term.kind == cpu.ON_OBJECT, scene.body_pos[world, term.target_body], scene.site_pos[world, term.site]
    )
    offset = scene.body_pos[world, term.body] - target
    mat = matrix_of(scene.site_quat[world, term.site])
    size = term.size
    gap = wp.length(wp.vec2(offset[0], offset[1]))
    touching = scene.touching[world, term.object]
    supported = term.target < 0 or touching[wp.max(term.target, 0)] == 1
    over = gap < cpu.OVER_METRES
    met = over and offset[2] >= 0.0 and supported
    if term.kind == cpu.ON_SITE:
        local = mat * offset
        over = wp.abs(local[0]) < size[0] and wp.abs(local[1]) < size[1]
        met = over and local[2] > size[2] - 0.005 and local[2] < size[2] + 0.1 and supported
    elif term.kind == cpu.IN_SITE:
        half = wp.abs(mat * size)
        over = wp.abs(offset[0]) < half[0] and wp.abs(offset[1]) < half[1]
        met = over and offset[2] > -half[2] - 0.01 and offset[2] < half[2]

    report = _TermReport()
    report.to_object = scene.body_centre[world, term.body] - scene.site_pos[world, scene.grip_site]
    report.to_target = -offset
    distance = wp.length(report.to_object)
    fingers = touching[cpu.LEFT_FINGER] + touching[cpu.RIGHT_FINGER]
    slip = wp.abs(distance - record[memory + cpu.GRIP_DISTANCE])
    report.held = fingers == 2 or (fingers == 1 and slip < cpu.SLIP_METRES)
    if fingers == 2:
        record[memory + cpu.GRIP_DISTANCE] = distance
    elif not report.held:
        record[memory + cpu.GRIP_DISTANCE] = wp.nan
    carried = 0.4 * _closeness(gap, record[memory + cpu.FIRST_GAP])
    if met:
        report.value = 1.0
    elif over and (report.held or distance < 2.0 * cpu.NEAR_METRES) and offset[2] > -0.02:
        report.stage = cpu.PLACE
        report.value = 0.8 + 0.1 * _closeness(wp.abs(offset[2]), 0.3)
    elif report.held:
        report.stage = cpu.CARRY
        report.value = 0.4 + carried
    else:
        report.stage = wp.where(distance < cpu.NEAR_METRES, cpu.GRASP, cpu.REACH)
        report.value = 0.2 * _closeness(distance, cpu.REACH_METRES) + carried / 2.0
    return report


@wp.func
def _joint_progress(scene: _Scene, world: int, term: _Term, first_gap: float) -> _TermReport:
    gap = float(0)
    part = int(0)  # noqa: RUF046, UP018
    needs_any = term.kind == cpu.OPEN or term.kind == cpu.TURN_ON  # the others need all their joints
    for joint in range(term.joints):
        joint_gap = term.sign * (term.threshold - scene.qpos[world, term.qpos[joint]])
        if joint == 0 or wp.where(needs_any, joint_gap < gap, joint_gap > gap):
            gap = joint_gap
            part = term.parts[joint]
    report = _TermReport()
    report.value = 1.0
    if gap >= 0.0:
        report.to_object = scene.body_centre[world, part] - scene.site_pos[world, scene.grip_site]
        travel = _closeness(gap, wp.where(first_gap > 0.0, first_gap, 0.1))
        reach = _closeness(wp.length(report.to_object), cpu.REACH_METRES)
        report.stage = wp.where(travel > 0.05, term.kind, cpu.REACH)
        report.value = 0.2 * wp.max(reach, wp.min(travel * 10.0, 1.0)) + 0.7 * travel
    return report


@wp.func
def _closeness(distance: float, scale: float) -> float:
    return wp.max(0.0, 1.0 - distance / scale)
