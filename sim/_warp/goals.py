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
class _Detail:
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
    pressure: wp.array[float]
    details: wp.array2d[_Detail]


class Judge:
    def __init__(self, tables: cpu.Judge, grip_site: int, memory: int, data: mjw.Data) -> None:
        terms = [_Term() for _ in tables.terms]
        for term, row in zip(terms, tables.terms, strict=True):
            for name in row.dtype.names:
                setattr(term, name, row[name].tolist())
        scene = self._scene = _Scene()
        scene.terms, scene.grip_site, scene.memory = wp.array(terms, _Term), grip_site, memory
        scene.owners, scene.bystanders = wp.array(tables.owners, int), wp.array(tables.bystanders, int)
        scene.qpos, scene.body_pos, scene.body_centre = data.qpos, data.xpos, data.xipos
        scene.site_pos, scene.site_quat = data.site_xpos, data.site_xquat
        scene.touching, scene.pressure = wp.zeros((data.nworld, *tables.touching.shape), int), wp.zeros(data.nworld)
        scene.details, self._data = wp.zeros((data.nworld, len(terms)), _Detail), data

    def __call__(self, records: wp.array) -> None:
        """Update each world's record, by the contacts and poses of MuJoCo's last pass."""
        scene, data, contact = self._scene, self._data, self._data.contact
        scene.touching.zero_()
        scene.pressure.zero_()
        found = [data.nacon, contact.worldid, contact.geom, contact.efc_address, data.efc.force]
        wp.launch(_note_contact, data.naconmax, [scene, *found])
        wp.launch(_judge, data.nworld, [scene, records])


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
    world, a, b = worlds[index], scene.owners[pairs[index][0]], scene.owners[pairs[index][1]]
    scene.touching[world, a, b] = 1
    scene.touching[world, b, a] = 1
    a_is_robot, b_is_robot = a >= cpu.ROBOT and a < cpu.FIRST_OBJECT, b >= cpu.ROBOT and b < cpu.FIRST_OBJECT
    if a_is_robot == b_is_robot or force_index[index, 0] < 0:
        return
    for each in range(scene.terms.shape[0]):
        term = scene.terms[each]
        if wp.where(term.joints > 0, term.target, term.object) == wp.where(a_is_robot, b, a):
            return
    wp.atomic_add(scene.pressure, world, forces[world, force_index[index, 0]])


@wp.kernel
def _judge(scene: _Scene, records: wp.array2d[float]) -> None:
    """A start was judged when it was settled, so all that is learned at an episode's first call is known."""
    world = wp.tid()
    record, count = records[world], scene.terms.shape[0]
    if scene.pressure[world] > cpu.HARD_CONTACT_NEWTONS:
        record[REPORT + cpu.COST] += 1.0
    for entity in range(scene.bystanders.shape[0]):
        body, origin = scene.bystanders[entity], scene.memory + 3 * (count + entity)
        if body < 0 or wp.isinf(record[origin]):
            continue
        if wp.length(scene.body_pos[world, body] - vector_at(record, origin)) > cpu.DISTURBED_METRES:
            record[origin] = wp.inf
            record[REPORT + cpu.COST] += 1.0
    for index in range(count):
        term, memory = scene.terms[index], scene.memory + 3 * index
        if term.joints > 0:
            scene.details[world, index] = _joint_progress(scene, world, term, record[memory])
        else:
            scene.details[world, index] = _placing_progress(scene, world, term, record, memory)
    _combine(scene, scene.details[world], record)


@wp.func
def _combine(scene: _Scene, details: wp.array[_Detail], record: wp.array[float]) -> None:
    count, met, best, focus = float(0), float(0), float(-1), int(0)  # noqa: RUF046, UP018 - Warp's mutable locals
    for index in range(scene.terms.shape[0]):
        term, value, shown = scene.terms[index], float(details[index].value), int(index)
        if term.required == 0 or (value == 1.0 and record[scene.memory + 3 * index + 2] == 1.0):
            continue
        count += 1.0
        if value == 1.0:
            met += 1.0
            continue
        if term.lid >= 0 and record[scene.memory + 3 * wp.max(term.lid, 0)] > 0.0:
            lid = wp.min(details[term.lid].value / 0.9, 1.0)
            value = (lid + wp.where(lid > 0.75, 2.0 * value, 0.0)) / 3.0
            shown = wp.where(lid > 0.75, index, term.lid)
        for other in range(scene.terms.shape[0]):
            its_lid = scene.terms[other].lid
            if term.kind == cpu.CLOSE and details[other].value < 1.0 and its_lid >= 0:
                value = wp.where(scene.terms[its_lid].qpos[0] == term.qpos[0], 0.0, value)
        if value > best:
            best = value
            focus = shown
    detail = details[focus]
    record[SUCCESS] = wp.where(met == count, 1.0, 0.0)
    record[REPORT + cpu.STAGE] = float(wp.where(met == count, cpu.DONE, detail.stage))
    record[REPORT + cpu.PROGRESS] = wp.where(count > 0.0, (met + wp.max(best, 0.0)) / count, 1.0)
    record[REPORT + cpu.HELD] = wp.where(detail.held, 1.0, 0.0)
    put_vector(record, REPORT + cpu.TO_OBJECT, detail.to_object)
    put_vector(record, REPORT + cpu.TO_TARGET, detail.to_target)


@wp.func
def _placing_progress(scene: _Scene, world: int, term: _Term, record: wp.array[float], memory: int) -> _Detail:
    target = wp.where(
        term.kind == cpu.ON_OBJECT, scene.body_pos[world, term.target_body], scene.site_pos[world, term.site]
    )
    offset, mat, size = (
        scene.body_pos[world, term.body] - target,
        matrix_of(scene.site_quat[world, term.site]),
        term.size,
    )
    gap, touching = wp.length(wp.vec2(offset[0], offset[1])), scene.touching[world, term.object]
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

    detail = _Detail()
    detail.to_object = scene.body_centre[world, term.body] - scene.site_pos[world, scene.grip_site]
    detail.to_target = -offset
    distance, fingers = wp.length(detail.to_object), touching[cpu.LEFT_FINGER] + touching[cpu.RIGHT_FINGER]
    detail.held = fingers == 2 or (fingers == 1 and wp.abs(distance - record[memory + 1]) < cpu.SLIP_METRES)
    record[memory + 1] = wp.where(fingers == 2, distance, wp.where(detail.held, record[memory + 1], wp.nan))
    carried = 0.4 * _closeness(gap, record[memory])
    if met:
        detail.value = 1.0
    elif over and (detail.held or distance < 2.0 * cpu.NEAR_METRES) and offset[2] > -0.02:
        detail.stage = cpu.PLACE
        detail.value = 0.8 + 0.1 * _closeness(wp.abs(offset[2]), 0.3)
    elif detail.held:
        detail.stage = cpu.CARRY
        detail.value = 0.4 + carried
    else:
        detail.stage = wp.where(distance < cpu.NEAR_METRES, cpu.GRASP, cpu.REACH)
        detail.value = 0.2 * _closeness(distance, cpu.REACH_METRES) + carried / 2.0
    return detail


@wp.func
def _joint_progress(scene: _Scene, world: int, term: _Term, first_gap: float) -> _Detail:
    gap, part = float(0), int(0)  # noqa: RUF046, UP018
    for joint in range(term.joints):
        own = term.sign * (term.threshold - scene.qpos[world, term.qpos[joint]])
        if joint == 0 or wp.where(term.kind == cpu.OPEN or term.kind == cpu.TURN_ON, own < gap, own > gap):
            gap = own
            part = term.parts[joint]
    detail = _Detail()
    detail.value = 1.0
    if gap >= 0.0:
        detail.to_object = scene.body_centre[world, part] - scene.site_pos[world, scene.grip_site]
        travel = _closeness(gap, wp.where(first_gap > 0.0, first_gap, 0.1))
        reach = _closeness(wp.length(detail.to_object), cpu.REACH_METRES)
        detail.stage = wp.where(travel > 0.05, term.kind, cpu.REACH)
        detail.value = 0.2 * wp.max(reach, wp.min(travel * 10.0, 1.0)) + 0.7 * travel
    return detail


@wp.func
def _closeness(distance: float, scale: float) -> float:
    return wp.max(0.0, 1.0 - distance / scale)
