"""Light the corners of the triangles that have won a sample, as fixed-function OpenGL does. Compiled."""

from typing import Any

import numpy as np

from vla_rl.sim._render.kernels import at_least, at_most, compiled, f32, floats, inlined, integers, no_alloc
from vla_rl.sim._render.raster import CORNERS_BYTES, FIRST_FACE, FIRST_POINT, POINT_BYTES, as_tuples, rotate, transform
from vla_rl.sim._render.simd import (
    WIDTH,
    as_bits,
    fill,
    load,
    load_rows,
    pointer,
    prefetch,
    sqrt,
    store,
    store_rows,
    to_int,
    where,
)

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

# A triangle is four quads, which fill a cache line. Each has three numbers, and then
#   P0: the index of its shape if that has a texture, or else -1
#   P1: how far a weight may lie outside the triangle
#   P2: its opacity
#   COLOURS: 1 for a mirror
# The first three are planes over the screen, which give its barycentric weights, b1 = P1 / P0 and b2 = P2 / P0.
# The last are integers: each corner's light, packed with `LIGHT_BITS` for each of red, green and blue.
P0, P1, P2, COLOURS, TRIANGLE_SIZE = range(0, 20, 4)
LIGHT_BITS = 10
FULL_LIGHT = 2**LIGHT_BITS - 1
# Its place in a texture is two more quads, in a table of their own. Each is a plane over those weights.
U, V, MAPPING_SIZE = range(0, 12, 4)
_NO_HIGHLIGHT = 8.0  # a highlight under exp(-this) does not show
_BATCH = 64  # triangles lit together, small enough to stay in cache
# The table of a batch's corners has a column for each corner, and three rows from each of these.
_POINT_ROW = 0
_NORMAL_ROW = 3
_COLOUR_ROW = 6
_STRIDE = 3 * _BATCH


@compiled
def prepare(
    shapes: np.ndarray,
    poses: np.ndarray,
    spans: np.ndarray,
    order: np.ndarray,
    drawn: np.ndarray,
    lights: np.ndarray,
    gain: float,
    focal: float,
    size: int,
) -> tuple:
    """Return a triangle and a mapping for each of the faces that were `drawn`. The first is no triangle.

    `spans` [S, 3] has each shape's level of detail and its range in `drawn`. `order` is that in which the shapes
    were drawn: each one's last vector spills over the next one's rows. `gain` dims colours, as a mirror does.
    Poses and lights are in view space.
    """
    rows = len(drawn) + WIDTH
    memory = np.empty((rows + 1) * TRIANGLE_SIZE, np.float32)
    aligned = -(np.int64(memory.ctypes.data) // 4) % TRIANGLE_SIZE
    triangles = memory[aligned : aligned + rows * TRIANGLE_SIZE].reshape(rows, TRIANGLE_SIZE)
    mappings = np.empty((rows, MAPPING_SIZE), np.float32)
    triangles[0] = 0
    mappings[0] = 0
    corners = np.zeros((_COLOUR_ROW + 3, _STRIDE), np.float32)
    faces = np.zeros((_BATCH, 4), np.int32)
    lights = lights.astype(np.float32)
    _fill(shapes, poses, spans, order, drawn, lights, gain, focal, size, triangles, mappings, corners, faces)
    return triangles, mappings


@no_alloc
def _fill(
    shapes: np.ndarray,
    poses: np.ndarray,
    spans: np.ndarray,
    order: np.ndarray,
    drawn: np.ndarray,
    lights: np.ndarray,
    gain: float,
    focal: float,
    size: int,
    triangles: np.ndarray,
    mappings: np.ndarray,
    corners: np.ndarray,
    faces: np.ndarray,
) -> None:
    for index in order:
        shape = shapes[index]
        level, first, end = spans[index]
        for batch in range(first, end, _BATCH):
            count = min(_BATCH, end - batch)
            _copy_faces(shape, drawn[batch : batch + count], faces)
            _set_up(shape, index, level, faces, count, poses[index], focal, size, triangles[batch:], corners)
            if shape.mip_count:
                _store_mappings(shape, faces, count, mappings[batch:])
            _light(shape, lights, f32(gain), corners, 3 * WIDTH * -(-count // WIDTH))
            _store_colours(shape, faces, count, corners, triangles[batch:])


@no_alloc
def _copy_faces(shape: Any, numbers: np.ndarray, faces: np.ndarray) -> None:
    """Copy a batch's faces, with the last one again to fill its vector."""
    source = pointer(shape.faces, np.int32)
    for i in range(WIDTH * -(-len(numbers) // WIDTH)):
        face = integers(numbers)[min(i, len(numbers) - 1)]
        for column in range(4):
            faces[i, column] = source[4 * face + column]
        address = shape.corners + CORNERS_BYTES * source[4 * face + 3]  # corners lie scattered over megabytes
        prefetch(address)
        prefetch(address + CORNERS_BYTES - 4)


@no_alloc
def _set_up(
    shape: Any,
    index: int,
    level: int,
    faces: np.ndarray,
    count: int,
    matrix: np.ndarray,
    focal: float,
    size: int,
    triangles: np.ndarray,
    corners: np.ndarray,
) -> None:
    """Fill all of a batch's triangles but their colours, and put their corners into `corners`, to be lit."""
    pose = as_tuples(matrix)
    points = pointer(shape.points + POINT_BYTES * shape.levels[level, FIRST_POINT], np.float32)
    attributes = pointer(shape.corners, np.float32)  # [F, 3, 5]: normal, u and v
    indices = integers(faces)
    rows = floats(triangles)
    texture = fill(f32(index if shape.mip_count else -1))
    # A coarse triangle stands for a patch of the surface: reaching beyond it would invent colours.
    reach = fill(0.0 if shape.levels[level, FIRST_FACE] > 0 else 1e3)
    for i in range(0, count, WIDTH):
        a = load_rows(points, 3, 0, indices, 4 * i, 4)
        b = load_rows(points, 3, 0, indices, 4 * i + 1, 4)
        c = load_rows(points, 3, 0, indices, 4 * i + 2, 4)
        ab = rotate(pose, b[0] - a[0], b[1] - a[1], b[2] - a[2])
        ac = rotate(pose, c[0] - a[0], c[1] - a[1], c[2] - a[2])
        first = transform(pose, a[0], a[1], a[2])
        store_rows(rows, TRIANGLE_SIZE, P0, i, _screen_plane(ab, ac, focal, size, texture))
        store_rows(rows, TRIANGLE_SIZE, P1, i, _screen_plane(ac, first, focal, size, reach))
        store_rows(rows, TRIANGLE_SIZE, P2, i, _screen_plane(first, ab, focal, size, fill(shape.alpha)))
        for axis in range(3):
            column = (_POINT_ROW + axis) * _STRIDE + 3 * i
            store(floats(corners), column, first[axis])
            store(floats(corners), column + WIDTH, first[axis] + ab[axis])
            store(floats(corners), column + 2 * WIDTH, first[axis] + ac[axis])

        for corner in range(3):
            x, y, z, _ = load_rows(attributes, 15, 5 * corner, indices, 4 * i + 3, 4)
            normal = rotate(pose, x, y, z)
            for axis in range(3):
                store(floats(corners), (_NORMAL_ROW + axis) * _STRIDE + 3 * i + corner * WIDTH, normal[axis])


@no_alloc
def _store_mappings(shape: Any, faces: np.ndarray, count: int, mappings: np.ndarray) -> None:
    attributes = pointer(shape.corners, np.float32)
    for i in range(0, count, WIDTH):
        _, _, a_u, a_v = load_rows(attributes, 15, 1, integers(faces), 4 * i + 3, 4)
        _, _, b_u, b_v = load_rows(attributes, 15, 6, integers(faces), 4 * i + 3, 4)
        _, _, c_u, c_v = load_rows(attributes, 15, 11, integers(faces), 4 * i + 3, 4)
        store_rows(floats(mappings), MAPPING_SIZE, U, i, (b_u - a_u, c_u - a_u, a_u, a_u))
        store_rows(floats(mappings), MAPPING_SIZE, V, i, (b_v - a_v, c_v - a_v, a_v, a_v))


@no_alloc
def _store_colours(shape: Any, faces: np.ndarray, count: int, corners: np.ndarray, triangles: np.ndarray) -> None:
    for i in range(0, count, WIDTH):
        mirror = fill(0)
        if shape.reflectance > 0:  # only the face whose normal is up
            up = load_rows(pointer(shape.corners, np.float32), 15, 0, integers(faces), 4 * i + 3, 4)[2]
            mirror = where(up > 0.99, 1, mirror)
        a = _packed_light(corners, 3 * i)
        b = _packed_light(corners, 3 * i + WIDTH)
        c = _packed_light(corners, 3 * i + 2 * WIDTH)
        store_rows(integers(triangles), TRIANGLE_SIZE, COLOURS, i, (a, b, c, mirror))


@inlined
def _packed_light(corners: np.ndarray, column: int) -> Any:
    packed = fill(0)
    for channel in range(3):
        light = at_least(load(floats(corners), (_COLOUR_ROW + channel) * _STRIDE + column), 0.0)
        packed = packed | to_int(at_most(light, 1.0) * FULL_LIGHT + 0.5) << LIGHT_BITS * channel
    return packed


@inlined
def _screen_plane(a: tuple, b: tuple, focal: float, size: int, fourth: Any) -> tuple:
    """Return ray . (a x b), as a plane over pixel indices."""
    x = a[1] * b[2] - a[2] * b[1]
    y = a[2] * b[0] - a[0] * b[2]
    z = a[0] * b[1] - a[1] * b[0]
    return x, y, z * focal + (x + y) * (0.5 - size / 2), fourth


@inlined
def _vector(values: Any, first: int) -> tuple:
    return values[first], values[first + 1], values[first + 2]


@no_alloc
def _light(shape: Any, lights: np.ndarray, gain: Any, corners: np.ndarray, count: int) -> None:
    """Fill the colour rows of the first `count` corners, by Blinn-Phong with a local viewer."""
    table = floats(corners)
    least_glint = f32(1 - _NO_HIGHLIGHT / shape.shininess)
    for i in range(0, count, WIDTH):
        point = _load_three(table, _POINT_ROW * _STRIDE + i, _STRIDE)
        normal = _load_three(table, _NORMAL_ROW * _STRIDE + i, _STRIDE)
        away = _unit(point[0], point[1], point[2])  # from the camera
        for channel in range(3):
            store(table, (_COLOUR_ROW + channel) * _STRIDE + i, fill(shape.emission * shape.colour[channel] * gain))
        for light in lights:
            aim = _vector(light, DIRECTION)
            ray = (fill(aim[0]), fill(aim[1]), fill(aim[2]))  # from the light to the point
            spot = fill(1.0)
            if not light[DIRECTIONAL]:
                ray = _unit(point[0] - light[POSITION], point[1] - light[POSITION + 1], point[2] - light[POSITION + 2])
                is_in_beam = _dot(ray, aim) >= light[COS_CUTOFF]
                if not as_bits(is_in_beam):
                    continue
                spot = where(is_in_beam, _power(_dot(ray, aim), light[EXPONENT]), 0.0)
            facing = _dot(normal, ray) * -1.0
            diffuse = at_least(facing, 0.0)
            glint = _dot(normal, _unit(ray[0] + away[0], ray[1] + away[1], ray[2] + away[2])) * -1.0
            specular = fill(0.0)
            if shape.specular and as_bits(glint > least_glint):
                specular = where(facing > 0.0, _power(glint, shape.shininess), 0.0) * shape.specular
            for channel in range(3):
                first = (_COLOUR_ROW + channel) * _STRIDE + i
                matte = (diffuse * light[DIFFUSE + channel] + light[AMBIENT + channel]) * (shape.colour[channel] * gain)
                store(table, first, load(table, first) + spot * (matte + specular * light[SPECULAR + channel]))


@inlined
def _load_three(table: Any, first: int, stride: int) -> tuple:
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
