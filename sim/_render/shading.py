"""Light the corners of the triangles that own a sample, as fixed-function OpenGL does. Compiled."""

from typing import Any

import numpy as np

from vla_rl.sim._render.raster import (
    CORNERS_BYTES,
    FACE_BYTES,
    FIRST_FACE,
    FIRST_POINT,
    POINT_BYTES,
    as_tuples,
    compiled,
    f32,
    inlined,
    no_alloc,
    transform,
)
from vla_rl.sim._render.simd import WIDTH, fill, load, pointer, prefetch, sqrt, store, where

# A light is one vector. These are the offsets of its parts; the first five have three numbers each.
POSITION = 0
DIRECTION = 3
AMBIENT = 6
DIFFUSE = 9
SPECULAR = 12
COS_CUTOFF = 15
EXPONENT = 16
DIRECTIONAL = 17  # if so, it has no position
LIGHT_SIZE = 18

LEVEL, FIRST_DRAWN, END_DRAWN = range(3)  # the columns of `spans`

# A visible triangle. Planes over the screen give its barycentric weights, b1 = p1 / p0 and b2 = p2 / p0, and each
# attribute is a plane over those weights.
_TRIANGLE = np.dtype(
    [
        *((name, np.float32, 3) for name in ("p0", "p1", "p2", "red", "green", "blue", "u", "v")),
        ("shape_index", np.uint16),
        ("coarse", np.bool_),  # it is of a simplified mesh
        ("mirror", np.bool_),
    ],
    align=True,
)
_BATCH = 80  # triangles lit together, small enough to stay in cache
# The table of a batch's corners has a column for each corner, and three rows from each of these.
_POINT_ROW = 0
_NORMAL_ROW = 3
_COLOUR_ROW = 6


@compiled
def visible_triangles(owner: np.ndarray, window: np.ndarray, count: int) -> np.ndarray:
    """Return [count]: 1 for each drawn triangle that still owns a sample. Owner 0 is no triangle."""
    visible = np.zeros(count, np.int32)
    for y in range(window[1], window[3]):
        samples = pointer(owner[y].ctypes.data, np.int32)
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
    """Return a `_TRIANGLE` for each visible triangle, and turn `slots` from flags into indices of those.

    `spans` [S, 3] has each shape's level of detail and its range in `drawn`. `gain` dims colours, as a mirror does.
    Poses and lights are in view space.
    """
    triangles = np.empty(slots.sum(), _TRIANGLE)
    corners = np.zeros((_COLOUR_ROW + 3, 3 * _BATCH), np.float32)
    _fill(shapes, poses, spans, drawn, slots, lights, gain, focal, size, triangles, corners)
    return triangles


@no_alloc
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
    triangles: np.ndarray,
    corners: np.ndarray,
) -> None:
    total = 0
    for index in range(len(shapes)):
        shape = shapes[index]
        level, first_drawn, end_drawn = spans[index]
        pose = as_tuples(poses[index])
        start = total
        for candidate in range(first_drawn, end_drawn):  # moves visible faces to the front of `drawn`, with no branch
            is_visible = slots[candidate]
            drawn[total] = drawn[candidate]
            slots[candidate] = total
            total += is_visible

        for batch in range(start, total, _BATCH):
            count = min(_BATCH, total - batch)
            faces = pointer(shape.faces, np.uint32)
            for face in drawn[batch : batch + count]:  # corners lie scattered over megabytes
                address = shape.corners + CORNERS_BYTES * faces[4 * face + 3]
                prefetch(address)
                prefetch(address + CORNERS_BYTES - 4)
            for i in range(count):
                triangles[batch + i].shape_index = index
                _set_up(shape, level, drawn[batch + i], pose, focal, size, triangles[batch + i], corners, 3 * i)
            _light(shape, lights, f32(gain), corners, 3 * count)
            for i in range(count):
                triangle = triangles[batch + i]
                _store_channel(triangle.red, corners, _COLOUR_ROW, 3 * i)
                _store_channel(triangle.green, corners, _COLOUR_ROW + 1, 3 * i)
                _store_channel(triangle.blue, corners, _COLOUR_ROW + 2, 3 * i)


@inlined
def _store_channel(plane: np.ndarray, corners: np.ndarray, row: int, column: int) -> None:
    _store_attribute(plane, corners[row, column], corners[row, column + 1], corners[row, column + 2])


@inlined
def _store_attribute(plane: np.ndarray, a: Any, b: Any, c: Any) -> None:
    """Write the plane over the barycentric weights that has these values at the three corners."""
    plane[0] = b - a
    plane[1] = c - a
    plane[2] = a


@inlined
def _set_up(
    shape: Any,
    level: int,
    face: int,
    pose: tuple,
    focal: float,
    size: int,
    triangle: Any,
    corners: np.ndarray,
    column: int,
) -> None:
    """Fill all of `triangle` but its colours, and put its corners into three columns of `corners`, to be lit."""
    points = pointer(shape.points + POINT_BYTES * shape.levels[level, FIRST_POINT], np.float32)
    indices = pointer(shape.faces + FACE_BYTES * face, np.uint32)
    attributes = pointer(shape.corners + CORNERS_BYTES * indices[3], np.float32)  # [3, 5]: normal, u and v
    a = _corner(pose, points, 3 * indices[0], attributes, 0, corners, column)
    b = _corner(pose, points, 3 * indices[1], attributes, 5, corners, column + 1)
    c = _corner(pose, points, 3 * indices[2], attributes, 10, corners, column + 2)
    _store_attribute(triangle.u, attributes[3], attributes[8], attributes[13])
    _store_attribute(triangle.v, attributes[4], attributes[9], attributes[14])
    triangle.coarse = shape.levels[level, FIRST_FACE] > 0
    triangle.mirror = shape.reflectance > 0 and attributes[2] > 0.99  # only the face whose normal is up
    ab = (b[0] - a[0], b[1] - a[1], b[2] - a[2])
    ac = (c[0] - a[0], c[1] - a[1], c[2] - a[2])
    _store_screen_plane(triangle.p0, ab, ac, focal, size)
    _store_screen_plane(triangle.p1, ac, a, focal, size)
    _store_screen_plane(triangle.p2, a, ab, focal, size)


@inlined
def _corner(pose: tuple, points: Any, point: int, normals: Any, normal: int, corners: np.ndarray, column: int) -> tuple:
    """Put a corner's position and normal, in view space, into its column. Return the position."""
    x, y, z = _vector(points, point)
    nx, ny, nz = _vector(normals, normal)
    position = transform(pose, x, y, z)
    table = pointer(corners.ctypes.data, np.float32)
    for axis in range(3):
        table[(_POINT_ROW + axis) * 3 * _BATCH + column] = position[axis]
        table[(_NORMAL_ROW + axis) * 3 * _BATCH + column] = pose[axis][0] * nx + pose[axis][1] * ny + pose[axis][2] * nz
    return position


@inlined
def _vector(values: Any, first: int) -> tuple:
    return values[first], values[first + 1], values[first + 2]


@inlined
def _store_screen_plane(plane: np.ndarray, a: tuple, b: tuple, focal: float, size: int) -> None:
    """Write ray . (a x b), as a plane over pixel indices."""
    x = a[1] * b[2] - a[2] * b[1]
    y = a[2] * b[0] - a[0] * b[2]
    z = a[0] * b[1] - a[1] * b[0]
    plane[0] = x
    plane[1] = y
    plane[2] = z * focal + (x + y) * (0.5 - size / 2)


@inlined
def _light(shape: Any, lights: np.ndarray, gain: Any, corners: np.ndarray, count: int) -> None:
    """Fill the colour rows of the first `count` corners, by Blinn-Phong with a local viewer."""
    table = pointer(corners.ctypes.data, np.float32)
    stride = corners.shape[1]
    for i in range(0, count, WIDTH):
        point = _load_rows(table, _POINT_ROW * stride + i, stride)
        normal = _load_rows(table, _NORMAL_ROW * stride + i, stride)
        away = _unit(point[0], point[1], point[2])  # from the camera
        for channel in range(3):
            store(table, (_COLOUR_ROW + channel) * stride + i, fill(shape.emission * shape.colour[channel] * gain))
        for light in lights:
            aim = _vector(light, DIRECTION)
            ray = (fill(aim[0]), fill(aim[1]), fill(aim[2]))  # from the light to the point
            spot = fill(1.0)
            if not light[DIRECTIONAL]:
                ray = _unit(point[0] - light[POSITION], point[1] - light[POSITION + 1], point[2] - light[POSITION + 2])
                spot = where(_dot(ray, aim) >= light[COS_CUTOFF], _power(_dot(ray, aim), light[EXPONENT]), 0.0)
            facing = _dot(normal, ray) * -1.0
            halfway = _unit(ray[0] + away[0], ray[1] + away[1], ray[2] + away[2])
            diffuse = where(facing > 0.0, facing, 0.0)
            specular = where(facing > 0.0, _power(_dot(normal, halfway) * -1.0, shape.shininess), 0.0) * shape.specular
            for channel in range(3):
                first = (_COLOUR_ROW + channel) * stride + i
                matte = (diffuse * light[DIFFUSE + channel] + light[AMBIENT + channel]) * (shape.colour[channel] * gain)
                colour = load(table, first) + spot * (matte + specular * light[SPECULAR + channel])
                store(table, first, where(colour < 1.0, colour, 1.0))


@inlined
def _load_rows(table: Any, first: int, stride: int) -> tuple:
    return load(table, first), load(table, first + stride), load(table, first + 2 * stride)


@inlined
def _dot(a: tuple, b: tuple) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def _unit(x: Any, y: Any, z: Any) -> tuple:
    scale = fill(1.0) / sqrt(x * x + y * y + z * z + 1e-20)
    return x * scale, y * scale, z * scale


@inlined
def _power(base: Any, exponent: Any) -> Any:
    """Return base ** exponent for a base up to 1, as exp(exponent * log(base) / 64) ** 64, with a series for each."""
    base = where(base > 0.0, base, 0.0)
    ratio = (base - 1.0) / (base + 1.0)
    squared = ratio * ratio
    log = ratio * (((squared * 0.5 + 2 / 5) * squared + 2 / 3) * squared + 2.0)
    power = log * (exponent / 64)
    power = where(power > -0.5, power, -0.5)
    result = ((power * (1 / 6) + 0.5) * power + 1.0) * power + 1.0
    for _ in range(6):
        result = result * result
    return result
