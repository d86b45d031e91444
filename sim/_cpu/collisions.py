"""Which geoms touch. MuJoCo's own functions find a pair's contacts; this file only spares it the pairs that are apart.

Each body has an odometer, which bounds how far any point of it has gone. Two geoms with a gap between them are not
looked at again until their odometers have together used that gap up. Every bound errs towards looking, so the contacts
depend on the poses alone, and not on what this simulator did before.

Positions are in the world's frame, and rotation matrices are flat, row by row.
"""

import ctypes
import itertools
import math
from typing import Any, NamedTuple

import mujoco
import numpy as np
from llvmlite import ir
from numba import extending, types

from vla_rl.sim._cpu.kernels import MUJOCO_LIBRARY, approximate, inlined, no_alloc
from vla_rl.sim._tier import tier

MAX_CONTACTS = 5000  # robosuite's
FIXED = -1  # the tree of a body that is fixed to the world. As an index into `awake`, it is a last entry that is False

_PLANE = int(mujoco.mjtGeom.mjGEOM_PLANE)
_BOX = int(mujoco.mjtGeom.mjGEOM_BOX)
_GEOM_TYPES = int(mujoco.mjtGeom.mjNGEOMTYPES)
# The doubles in what a collision function writes for one contact: an mjContact, or later an mjPreContact. Both begin
# with the distance, the position, the normal and a tangent, which may be zero.
_FOUND_SIZE = {"exact": 72, "current": 10}
_SLACK = 1e-5  # m: MuJoCo's convex collisions are exact only to 1e-6
_FAR = 0.02  # m: beyond this gap, bounding spheres are good enough
_LEAST_TRAVEL = 1e-12  # m: any motion at all shows on an odometer
_MAX_ODOMETER = 1000.0  # m: beyond this, rounding would swallow that
_BOX_TOLERANCE = 1.01

_intrinsic: Any = extending.intrinsic
_mj_distance: Any = types.ExternalFunction(
    "mj_geomDistance", types.float64(types.uintp, types.uintp, types.intc, types.intc, types.float64, types.uintp)
)

CONTACT = np.dtype(
    [
        ("geoms", np.int32, 2),
        ("distance", np.float64),  # negative where they overlap
        ("position", np.float64, 3),
        ("frame", np.float64, (3, 3)),  # the normal, from the first geom to the second, and two tangents
        ("force", np.float64),  # along the normal, once it has been solved for
    ]
)
_GEOM = np.dtype(
    [
        ("type", np.int64),
        ("margin", np.float64),
        ("radius", np.float64),
        ("centre", np.float64, 3),  # of its bounding box, in its own frame
        ("half", np.float64, 3),
        ("first_corner", np.int64),  # of a mesh's convex hull; another geom has none
        ("end_corner", np.int64),
    ]
)
_BODY = np.dtype(
    [
        ("tree", np.int64),
        ("radius", np.float64),
        ("odometer", np.float64),
        ("position", np.float64, 3),  # when the odometer was last read
        ("quat", np.float64, 4),
    ]
)
# `due` is the sum of the two odometers at which a pair may touch, and `checked` the sum when it was last looked at.
_BODY_PAIR = np.dtype(
    [("bodies", np.int32, 2), ("first", np.int32), ("end", np.int32), ("due", np.float64), ("checked", np.float64)]
)
# A pair's `direction` is one in which they were apart when they were last measured.
_GEOM_PAIR = np.dtype(
    [("geoms", np.int32, 2), ("due", np.float64), ("direction", np.float32, 3), ("touching", np.bool_)], align=True
)


class Collisions(NamedTuple):
    """One model's pairs that may collide. The poses are views of its data."""

    model: int  # addresses
    data: int
    functions: np.ndarray  # MuJoCo's collision function for each two types of geom
    filters_boxes: bool  # the exact tier's function for two boxes returns some contacts that must be dropped
    geoms: np.ndarray
    corners: np.ndarray  # [3, N], each in its geom's frame
    bodies: np.ndarray
    body_pairs: np.ndarray
    geom_pairs: np.ndarray  # each pair of bodies has a stretch of these
    body_pos: np.ndarray
    body_quat: np.ndarray
    geom_pos: np.ndarray
    geom_mat: np.ndarray
    found: np.ndarray  # room for one pair's contacts
    contacts: np.ndarray


def bind(model: mujoco.MjModel, data: mujoco.MjData) -> Collisions:
    """Return the first argument of this file's kernels."""
    table = (ctypes.c_size_t * _GEOM_TYPES**2).in_dll(ctypes.CDLL(MUJOCO_LIBRARY), "mjCOLLISIONFUNC")
    functions = np.array(table).reshape(_GEOM_TYPES, _GEOM_TYPES)

    geoms = np.zeros(model.ngeom, _GEOM)
    geoms["type"] = model.geom_type
    geoms["margin"] = model.geom_margin
    geoms["radius"] = model.geom_rbound
    geoms["centre"] = model.geom_aabb[:, :3]
    geoms["half"] = model.geom_aabb[:, 3:]
    hulls = [_hull(model, geom) for geom in range(model.ngeom)]
    geoms["end_corner"] = np.cumsum([len(hull) for hull in hulls])
    geoms["first_corner"][1:] = geoms["end_corner"][:-1]

    bodies = np.zeros(model.nbody, _BODY)
    bodies["tree"] = model.body_treeid
    np.maximum.at(bodies["radius"], model.geom_bodyid, np.linalg.norm(model.geom_pos, axis=1) + model.geom_rbound)

    body_pairs, geom_pairs = _pairs(model, functions)
    return Collisions(
        model=model._address,
        data=data._address,
        functions=functions,
        filters_boxes=tier() == "exact",
        geoms=geoms,
        corners=np.concatenate(hulls).T.copy(),
        bodies=bodies,
        body_pairs=body_pairs,
        geom_pairs=geom_pairs,
        body_pos=data.xpos,
        body_quat=data.xquat,
        geom_pos=data.geom_xpos,
        geom_mat=data.geom_xmat,
        found=np.zeros((mujoco.mjMAXCONPAIR, _FOUND_SIZE[tier()])),
        contacts=np.empty(MAX_CONTACTS, CONTACT),
    )


def _hull(model: mujoco.MjModel, geom: int) -> np.ndarray:
    """Return the corners [N, 3] of a mesh's convex hull, which is what collides."""
    mesh = model.geom_dataid[geom]
    if model.geom_type[geom] != mujoco.mjtGeom.mjGEOM_MESH or model.mesh_graphadr[mesh] < 0:
        return np.empty((0, 3), np.float32)
    graph = model.mesh_graph[model.mesh_graphadr[mesh] :]  # two counts, each corner's edges, and then its vertex
    count = graph[0]
    return model.mesh_vert[model.mesh_vertadr[mesh] + graph[2 + count : 2 + 2 * count]]


def _pairs(model: mujoco.MjModel, functions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs that MuJoCo's filters let through, each with its geoms in MuJoCo's order."""
    welds = model.body_weldid.tolist()
    parents = model.body_weldid[model.body_parentid[model.body_weldid]].tolist()
    excluded = set(model.exclude_signature.tolist())
    geoms_of = {body: np.flatnonzero(model.geom_bodyid == body) for body in np.unique(model.geom_bodyid).tolist()}
    kinds = model.geom_type
    matches = (model.geom_contype[:, None] & model.geom_conaffinity) != 0
    matches = (matches | matches.T) & ((functions | functions.T) != 0)[np.ix_(kinds, kinds)]

    body_pairs = []
    stretches = []
    count = 0
    for a, b in itertools.combinations(geoms_of, 2):
        are_jointed = welds[a] and welds[b] and (welds[a] == parents[b] or welds[b] == parents[a])
        if welds[a] == welds[b] or are_jointed or (a << 16) + b in excluded:
            continue
        rows, columns = matches[geoms_of[a][:, None], geoms_of[b]].nonzero()
        stretches.append(np.column_stack([geoms_of[a][rows], geoms_of[b][columns]]))
        body_pairs.append(((a, b), count, count + len(rows), 0.0, -1.0))
        count += len(rows)

    geoms = np.concatenate(stretches)
    geom_pairs = np.zeros(count, _GEOM_PAIR)
    geom_pairs["geoms"] = np.where(kinds[geoms[:, :1]] > kinds[geoms[:, 1:]], geoms[:, ::-1], geoms)
    return np.array(body_pairs, _BODY_PAIR), geom_pairs


@no_alloc
def find_contacts(scene: Collisions, awake: np.ndarray) -> int:
    """Write the contacts of the trees that are `awake`, and return how many there are. A tree that they touch wakes."""
    _read_odometers(scene)
    bodies = scene.bodies
    count = 0
    woke = True
    while woke:
        count = 0
        woke = False
        for pair in scene.body_pairs:
            a = bodies[pair.bodies[0]]
            b = bodies[pair.bodies[1]]
            odometers = a.odometer + b.odometer
            if odometers < pair.due or not (awake[a.tree] or awake[b.tree]):
                continue
            before = count
            count = _collide_bodies(scene, pair, odometers, count)
            for tree in (a.tree, b.tree):
                if count > before and tree != FIXED and not awake[tree]:
                    awake[tree] = True
                    woke = True
    return count


@no_alloc
def add_resting_contacts(scene: Collisions, awake: np.ndarray, count: int) -> int:
    """After `count` contacts, list one with no force for each two resting geoms that touch. Return the new count."""
    for pair in scene.body_pairs:
        a = scene.bodies[pair.bodies[0]]
        b = scene.bodies[pair.bodies[1]]
        odometers = a.odometer + b.odometer
        if odometers < pair.due or awake[a.tree] or awake[b.tree]:
            continue
        if odometers != pair.checked:
            _collide_bodies(scene, pair, odometers, count)
        for geom_pair in scene.geom_pairs[pair.first : pair.end]:
            if geom_pair.touching and count < MAX_CONTACTS:
                contact = scene.contacts[count]
                contact.geoms[0] = geom_pair.geoms[0]
                contact.geoms[1] = geom_pair.geoms[1]
                contact.force = 0.0
                count += 1
    return count


@no_alloc
def _read_odometers(scene: Collisions) -> None:
    farthest = 0.0
    for index in range(len(scene.bodies)):
        body = scene.bodies[index]
        shift = 0.0
        turn = 0.0
        for axis in range(3):
            shift += (scene.body_pos[index, axis] - body.position[axis]) ** 2
            body.position[axis] = scene.body_pos[index, axis]
        for axis in range(4):
            turn += (scene.body_quat[index, axis] - body.quat[axis]) ** 2
            body.quat[axis] = scene.body_quat[index, axis]
        if shift or turn:
            body.odometer += math.sqrt(shift) + 2 * body.radius * math.sqrt(turn) + _LEAST_TRAVEL
        farthest = max(farthest, body.odometer)
    if farthest > _MAX_ODOMETER:
        for body in scene.bodies:
            body.odometer = 0.0
        for pair in scene.body_pairs:
            pair.due = 0.0
            pair.checked = -1.0
        for pair in scene.geom_pairs:
            pair.due = 0.0


@inlined
def _collide_bodies(scene: Collisions, pair: Any, odometers: float, count: int) -> int:
    soonest = math.inf
    for index in range(pair.first, pair.end):
        geom_pair = scene.geom_pairs[index]
        if odometers >= geom_pair.due:
            count = _look_at(scene, geom_pair, odometers, count)
        soonest = min(soonest, geom_pair.due)
    pair.due = soonest
    pair.checked = odometers
    return count


@inlined
def _look_at(scene: Collisions, pair: Any, odometers: float, count: int) -> int:
    """Add a pair of geoms' contacts, or else find how long it can be left alone. Return the new count."""
    first = pair.geoms[0]
    second = pair.geoms[1]
    margin = max(scene.geoms[first].margin, scene.geoms[second].margin)
    near = margin + _SLACK
    gap = _least_gap(scene.geoms, scene.geom_pos, scene.geom_mat, first, second)
    has_hull = scene.geoms[second].first_corner < scene.geoms[second].end_corner and scene.geoms[first].type != _PLANE
    if gap <= near and has_hull and not pair.touching:
        gap = _gap_along(scene, first, second, pair.direction)
    before = count
    if gap <= near:
        count = _collide_geoms(scene, first, second, margin, count)
        if has_hull and count == before:
            _aim(scene, first, second, pair.direction)
    pair.touching = count > before
    pair.due = odometers + gap - near
    return count


@inlined
def _aim(scene: Collisions, first: int, second: int, direction: np.ndarray) -> None:
    """Write the direction between two geoms' nearest points. It is only a hint, which `_gap_along` tests."""
    ends = scene.found[0]
    _mj_distance(scene.model, scene.data, first, second, 1.0, ends.ctypes.data)
    length = math.sqrt((ends[3] - ends[0]) ** 2 + (ends[4] - ends[1]) ** 2 + (ends[5] - ends[2]) ** 2)
    for axis in range(3):
        direction[axis] = (ends[3 + axis] - ends[axis]) / length if length > 0 else 0.0


@inlined
def _gap_along(scene: Collisions, first: int, second: int, direction: np.ndarray) -> float:
    """Return how far `second` lies beyond `first` in a direction, which is a unit vector or zero."""
    x, y, z = direction[0], direction[1], direction[2]
    return -_reach(scene, first, x, y, z) - _reach(scene, second, -x, -y, -z)


@inlined
def _reach(scene: Collisions, index: int, x: float, y: float, z: float) -> float:
    """Return how far a geom's hull, or else its bounding box, reaches in a direction."""
    geom = scene.geoms[index]
    mat = scene.geom_mat[index]
    u = mat[0] * x + mat[3] * y + mat[6] * z
    v = mat[1] * x + mat[4] * y + mat[7] * z
    w = mat[2] * x + mat[5] * y + mat[8] * z
    if geom.first_corner == geom.end_corner:
        reach = u * geom.centre[0] + v * geom.centre[1] + w * geom.centre[2]
        reach += abs(u) * geom.half[0] + abs(v) * geom.half[1] + abs(w) * geom.half[2]
    else:
        reach = _farthest(scene.corners, geom.first_corner, geom.end_corner, u, v, w)
    return reach + x * scene.geom_pos[index, 0] + y * scene.geom_pos[index, 1] + z * scene.geom_pos[index, 2]


@approximate
def _farthest(corners: np.ndarray, first: int, end: int, u: float, v: float, w: float) -> float:
    x, y, z = np.float32(u), np.float32(v), np.float32(w)
    farthest = np.float32(-1e9)
    for corner in range(np.uint64(first), np.uint64(end)):
        along = x * corners[0, corner] + y * corners[1, corner] + z * corners[2, corner]
        if along > farthest:
            farthest = along
    return float(farthest)


@no_alloc
def _least_gap(geoms: np.ndarray, positions: np.ndarray, mats: np.ndarray, first: int, second: int) -> float:
    """Return a distance that two geoms are at least apart: by bounding spheres, or along a bounding box's axis."""
    a = geoms[first]
    b = geoms[second]
    x = positions[second, 0] - positions[first, 0]
    y = positions[second, 1] - positions[first, 1]
    z = positions[second, 2] - positions[first, 2]
    if a.type == _PLANE:
        return mats[first, 2] * x + mats[first, 5] * y + mats[first, 8] * z - b.radius
    gap = math.sqrt(x * x + y * y + z * z) - a.radius - b.radius
    if gap > _FAR:
        return gap
    gap = max(gap, _gap_along_axes(a, mats[first], b, mats[second], x, y, z))
    return max(gap, _gap_along_axes(b, mats[second], a, mats[first], -x, -y, -z))


@no_alloc
def _gap_along_axes(a: Any, a_mat: np.ndarray, b: Any, b_mat: np.ndarray, x: float, y: float, z: float) -> float:
    """Return the widest gap between two bounding boxes along an axis of `a`, from which `b` lies at x, y, z."""
    gap = -math.inf
    for i in range(3):
        between = a_mat[i] * x + a_mat[3 + i] * y + a_mat[6 + i] * z - a.centre[i]
        reach = a.half[i]
        for j in range(3):
            cosine = a_mat[i] * b_mat[j] + a_mat[3 + i] * b_mat[3 + j] + a_mat[6 + i] * b_mat[6 + j]
            between += cosine * b.centre[j]
            reach += abs(cosine) * b.half[j]
        gap = max(gap, abs(between) - reach)
    return gap


@inlined
def _collide_geoms(scene: Collisions, first: int, second: int, margin: float, count: int) -> int:
    """Add two geoms' contacts to the `count` that there are, as far as there is room. Return the new count."""
    first_type = scene.geoms[first].type
    second_type = scene.geoms[second].type
    function = scene.functions[first_type, second_type]
    found = scene.found
    found_count = _call_collision(function, scene.model, scene.data, found.ctypes.data, first, second, margin)
    is_filtered = scene.filters_boxes and first_type == _BOX and second_type == _BOX
    for index in range(found_count):
        point = found[index, 1:4]
        if is_filtered and (_is_stray(scene, point, first, second, margin) or _recurs(found, index, found_count)):
            continue
        if count < MAX_CONTACTS:
            contact = scene.contacts[count]
            contact.geoms[0] = first
            contact.geoms[1] = second
            contact.distance = found[index, 0]
            contact.force = 0.0
            for axis in range(3):
                contact.position[axis] = point[axis]
            _set_frame(contact.frame, found[index, 4], found[index, 5], found[index, 6])
            count += 1
    return count


@inlined
def _is_stray(scene: Collisions, point: np.ndarray, first: int, second: int, margin: float) -> bool:
    """Return whether a point is clearly outside one box, and not clearly inside the other."""
    a = _box_measure(scene, point, first, margin)
    b = _box_measure(scene, point, second, margin)
    return max(a, b) > _BOX_TOLERANCE and min(a, b) >= 1 / _BOX_TOLERANCE


@inlined
def _box_measure(scene: Collisions, point: np.ndarray, geom: int, margin: float) -> float:
    """Return by what factor a box, with its margin, would have to be scaled to just hold a point."""
    measure = 0.0
    for axis in range(3):
        along = 0.0
        for k in range(3):
            along += scene.geom_mat[geom, 3 * k + axis] * (point[k] - scene.geom_pos[geom, k])
        measure = max(measure, abs(along) / (scene.geoms[geom].half[axis] + margin))
    return measure


@no_alloc
def _recurs(found: np.ndarray, index: int, count: int) -> bool:
    """Return whether a later contact is at the very same point."""
    recurs = False
    for later in range(index + 1, count):
        is_same = True
        for column in range(1, 4):
            is_same &= found[later, column] == found[index, column]
        recurs |= is_same
    return recurs


@no_alloc
def _set_frame(frame: np.ndarray, x: float, y: float, z: float) -> None:
    """Write a normal and two tangents. Friction is the same in every direction, so any two will do."""
    length = math.sqrt(x * x + y * y + z * z)
    x, y, z = x / length, y / length, z / length
    u, v, w = (-y, x, 0.0) if abs(z) < 0.5 else (0.0, -z, y)
    length = math.sqrt(u * u + v * v + w * w)
    u, v, w = u / length, v / length, w / length
    for row, axis in enumerate(((x, y, z), (u, v, w), (y * w - z * v, z * u - x * w, x * v - y * u))):
        for column in range(3):
            frame[row, column] = axis[column]


@_intrinsic
def _call_collision(
    typing_context: Any, function: Any, model: Any, data: Any, found: Any, first: Any, second: Any, margin: Any
) -> Any:
    """Call one of MuJoCo's collision functions by its address. Some of them have no symbol."""
    signature = types.intc(*[types.uintp] * 4, types.intc, types.intc, types.float64)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address, *rest = arguments
        kind = ir.FunctionType(ir.IntType(32), [argument.type for argument in rest])
        return builder.call(builder.inttoptr(address, kind.as_pointer()), rest)

    return signature, generate
