"""Light the corners of the triangles that own a sample, as fixed-function OpenGL does. Compiled."""

from typing import Any

import numpy as np

from vla_rl.sim._render.lanes import WIDTH, at, fill, load, prefetch, sqrt, store, where
from vla_rl.sim._render.raster import compiled, f32, inlined, lean, rows, transform

# A light, in view space. A DIRECTIONAL one has no position.
POSITION, DIRECTION, AMBIENT, DIFFUSE, SPECULAR, COS_CUTOFF, EXPONENT, DIRECTIONAL, LIGHT_SIZE = (
    0,
    3,
    6,
    9,
    12,
    15,
    16,
    17,
    18,
)
# A visible triangle. Planes over the screen give its barycentric weights, b1 = p1 / p0 and b2 = p2 / p0, and each
# attribute is a plane over those weights.
_PLANES = [(name, np.float32, 3) for name in ("p0", "p1", "p2", "red", "green", "blue", "u", "v")]
_RECORD = np.dtype([*_PLANES, ("owner", np.uint16), ("coarse", np.bool_), ("mirror", np.bool_)], align=True)
_BATCH = 80  # triangles lit together, small enough to stay in cache


@compiled
def visible_triangles(owner: np.ndarray, window: np.ndarray, count: int) -> np.ndarray:
    """[count + 1]: 1 for each drawn triangle that still owns a sample. Owner 0 is nothing."""
    visible = np.zeros(count, np.int32)
    for y in range(window[1], window[3]):
        samples = at(owner[y].ctypes.data, np.int32)
        for sample in range(4 * window[0], 4 * window[2]):
            visible[np.uint32(samples[sample])] = 1
    visible[0] = 0
    return visible


@compiled
def prepare(
    shapes: np.ndarray,
    poses: np.ndarray,
    spans: np.ndarray,
    drawn: np.ndarray,
    slots: np.ndarray,
    lights: np.ndarray,
    gain: float,
    focal: float,
    size: int,
) -> np.ndarray:
    """The records of the visible triangles. Turns `slots` from flags into indices of those records.

    `spans` [S, 3] has each shape's level and its range in `drawn`. `gain` dims colours, as a mirror does.
    """
    records = np.empty(slots.sum(), _RECORD)
    corners = np.zeros((9, 3 * _BATCH), np.float32)  # three rows each: position, normal, colour
    _fill(shapes, poses, spans, drawn, slots, lights, gain, focal, size, records, corners)
    return records


@lean
def _fill(
    shapes: np.ndarray,
    poses: np.ndarray,
    spans: np.ndarray,
    drawn: np.ndarray,
    slots: np.ndarray,
    lights: np.ndarray,
    gain: float,
    focal: float,
    size: int,
    records: np.ndarray,
    corners: np.ndarray,
) -> None:
    total = 0
    for index in range(len(shapes)):
        shape, (level, first, end) = shapes[index], spans[index]
        start, pose = total, rows(poses[index])
        for name in range(first, end):  # moves the visible faces to the front of `drawn`, without a branch
            drawn[total], slots[name], total = drawn[name], total, total + slots[name]
        for batch in range(start, total, _BATCH):
            count, faces = min(_BATCH, total - batch), at(shape.faces, np.uint32)
            for face in drawn[batch : batch + count]:  # corners lie scattered over megabytes
                prefetch(shape.corners + 60 * faces[4 * face + 3])
                prefetch(shape.corners + 60 * faces[4 * face + 3] + 56)
            for i in range(count):
                records[batch + i].owner = index
                _set_up(shape, level, drawn[batch + i], pose, focal, size, records[batch + i], corners, 3 * i)
            _light(shape, lights, f32(gain), corners, 3 * count)
            for i in range(count):
                record = records[batch + i]
                _store(record.red, corners[6, 3 * i], corners[6, 3 * i + 1], corners[6, 3 * i + 2])
                _store(record.green, corners[7, 3 * i], corners[7, 3 * i + 1], corners[7, 3 * i + 2])
                _store(record.blue, corners[8, 3 * i], corners[8, 3 * i + 1], corners[8, 3 * i + 2])


@inlined
def _store(plane: np.ndarray, a: Any, b: Any, c: Any) -> None:
    """An attribute with these values at the three corners."""
    plane[0], plane[1], plane[2] = b - a, c - a, a


@inlined
def _set_up(
    shape: Any,
    level: int,
    face: int,
    pose: tuple,
    focal: float,
    size: int,
    record: Any,
    corners: np.ndarray,
    column: int,
) -> None:
    points, faces = at(shape.points + 12 * shape.levels[level, 0], np.float32), at(shape.faces + 16 * face, np.uint32)
    source = at(shape.corners + 60 * faces[3], np.float32)
    origin = _corner(pose, points, 3 * faces[0], source, 0, corners, column)
    b = _corner(pose, points, 3 * faces[1], source, 5, corners, column + 1)
    c = _corner(pose, points, 3 * faces[2], source, 10, corners, column + 2)
    _store(record.u, source[3], source[8], source[13])
    _store(record.v, source[4], source[9], source[14])
    record.coarse, record.mirror = shape.levels[level, 2] > 0, shape.reflectance > 0 and source[2] > 0.99
    one = (b[0] - origin[0], b[1] - origin[1], b[2] - origin[2])
    two = (c[0] - origin[0], c[1] - origin[1], c[2] - origin[2])
    _store_plane(record.p0, one, two, focal, size)
    _store_plane(record.p1, two, origin, focal, size)
    _store_plane(record.p2, origin, one, focal, size)


@inlined
def _corner(pose: tuple, points: Any, point: int, normals: Any, normal: int, corners: np.ndarray, column: int) -> tuple:
    """Put a corner's position and normal, in view space, into its column. Returns the position."""
    x, y, z = points[point], points[point + 1], points[point + 2]
    nx, ny, nz = normals[normal], normals[normal + 1], normals[normal + 2]
    position, table = transform(pose, x, y, z), at(corners.ctypes.data, np.float32)
    for axis in range(3):
        table[axis * 3 * _BATCH + column] = position[axis]
        table[(3 + axis) * 3 * _BATCH + column] = pose[axis][0] * nx + pose[axis][1] * ny + pose[axis][2] * nz
    return position


@inlined
def _store_plane(plane: np.ndarray, a: tuple, b: tuple, focal: float, size: int) -> None:
    """ray . (a x b), as a plane over pixel indices."""
    x, y, z = a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]
    plane[0], plane[1], plane[2] = x, y, z * focal + (x + y) * (0.5 - size / 2)


@inlined
def _light(shape: Any, lights: np.ndarray, gain: Any, corners: np.ndarray, count: int) -> None:
    """Blinn-Phong with a local viewer."""
    table, row = at(corners.ctypes.data, np.float32), corners.shape[1]
    for i in range(0, count, WIDTH):
        point = load(table, i), load(table, row + i), load(table, 2 * row + i)
        normal = load(table, 3 * row + i), load(table, 4 * row + i), load(table, 5 * row + i)
        away = _unit(point[0], point[1], point[2])
        for channel in range(3):
            store(table, (6 + channel) * row + i, fill(shape.emission * shape.colour[channel] * gain))
        for light in lights:
            aim = light[DIRECTION], light[DIRECTION + 1], light[DIRECTION + 2]
            ray, spot = (fill(aim[0]), fill(aim[1]), fill(aim[2])), fill(1.0)  # from the light to the point
            if not light[DIRECTIONAL]:
                ray = _unit(point[0] - light[POSITION], point[1] - light[POSITION + 1], point[2] - light[POSITION + 2])
                spot = where(_dot(ray, aim) >= light[COS_CUTOFF], _power(_dot(ray, aim), light[EXPONENT]), 0.0)
            facing = _dot(normal, ray) * -1.0
            halfway = _unit(ray[0] + away[0], ray[1] + away[1], ray[2] + away[2])
            diffuse = where(facing > 0.0, facing, 0.0)
            specular = where(facing > 0.0, _power(_dot(normal, halfway) * -1.0, shape.shininess), 0.0) * shape.specular
            for channel in range(3):
                matte = (diffuse * light[DIFFUSE + channel] + light[AMBIENT + channel]) * (shape.colour[channel] * gain)
                colour = load(table, (6 + channel) * row + i) + spot * (matte + specular * light[SPECULAR + channel])
                store(table, (6 + channel) * row + i, where(colour < 1.0, colour, 1.0))


@inlined
def _dot(a: tuple, b: tuple) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def _unit(x: Any, y: Any, z: Any) -> tuple:
    scale = fill(1.0) / sqrt(x * x + y * y + z * z + 1e-20)
    return x * scale, y * scale, z * scale


@inlined
def _power(base: Any, exponent: Any) -> Any:
    """base ** exponent for a base up to 1, by series for the logarithm and the exponential."""
    base = where(base > 0.0, base, 0.0)
    t = (base - 1.0) / (base + 1.0)
    s = t * t
    y = t * (((s * 0.5 + 2 / 5) * s + 2 / 3) * s + 2.0) * (exponent / 64)
    y = where(y > -0.5, y, -0.5)
    result = ((y * (1 / 6) + 0.5) * y + 1.0) * y + 1.0
    for _ in range(6):
        result = result * result
    return result
