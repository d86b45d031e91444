"""Visibility: which triangle is nearest at each of a pixel's four samples. Compiled.

View space is x right, y down, z forward. A point on the screen is x and y in pixels, and 1/z.
"""

import math
from typing import Any

import numpy as np

from vla_rl.sim._render.coverage import BATCH, LARGE, draw_large, draw_small, set_up
from vla_rl.sim._render.kernels import f32, floats, inlined, integers, no_alloc
from vla_rl.sim._render.meshes import CELLS
from vla_rl.sim._render.occlusion import is_hidden
from vla_rl.sim._render.simd import LANES, WIDTH, fill, load_rows, pointer, store_rows, where

PADDING = WIDTH  # pixels past the end of each row, and points or faces past the end of a mesh, for the last vector
_CELL_PIXELS = 1.7  # a mesh is drawn at the coarsest level whose cells look no larger than this
_ALL_PLANES = 31

# A mesh, a texture and a material, fixed to a body. Meshes and textures are given by address: all tasks share them.
SHAPE = np.dtype(
    [
        ("body", np.int64),
        ("lamp", np.int64),  # the stove burner that must glow for it to show, or -1
        ("sky", np.int64),
        ("points", np.int64),  # the addresses of the arrays of `meshes.levels_of_detail`
        ("faces", np.int64),
        ("corners", np.int64),
        ("texels", np.int64),  # the addresses of the arrays of `textures.bordered`
        ("mips", np.int64),
        ("mip_count", np.int64),  # 0 without a texture
        ("fixed", np.bool_),  # the same in every frame of every episode
        ("levels", np.int64, (len(CELLS) + 1, 4)),
        ("pose", np.float64, (3, 4)),  # in its body's frame
        ("bounds", np.float64, (2, 3)),  # low and high
        ("colour", np.float32, 3),
        ("texture_size", np.float32, 2),
        ("alpha", np.float32),
        ("specular", np.float32),
        ("shininess", np.float32),
        ("emission", np.float32),
        ("reflectance", np.float32),
    ],
    align=True,
)
FIRST_POINT, POINT_COUNT, FIRST_FACE, FACE_COUNT = range(4)  # the columns of `levels`
POINT_BYTES = 12
CORNERS_BYTES = 60  # of one face


@no_alloc
def level_in_view(shape: Any, pose: np.ndarray, focal: float, near: float, size: int, window: np.ndarray) -> int:
    """Return the level of detail to draw, or -1 if the shape's box lies outside `window`: left, top, right, bottom."""
    bounds = shape.bounds
    outside = _ALL_PLANES
    for corner in range(8):
        x, y, z = transform(pose, bounds[corner & 1, 0], bounds[corner >> 1 & 1, 1], bounds[corner >> 2, 2])
        outside &= _outcode(x, y, z, focal, near, size / 2, (window[0], window[1], window[2], window[3]))
    if outside:
        return -1
    squared_distance = 0.0  # from the camera to the box
    for axis in range(3):
        camera = -(pose[0, axis] * pose[0, 3] + pose[1, axis] * pose[1, 3] + pose[2, axis] * pose[2, 3])
        squared_distance += max(bounds[0, axis] - camera, camera - bounds[1, axis], 0.0) ** 2
    level = 0
    for cell in CELLS:
        if cell < _CELL_PIXELS * math.sqrt(squared_distance) / focal:
            level += 1
    return level


@inlined
def _outcode(x: float, y: float, z: float, focal: float, near: float, centre: float, window: tuple) -> int:
    """Return a bit for each plane of the view that a point lies beyond: near, left, top, right and bottom."""
    column = focal * x + centre * z  # times z, which may be 0
    row = focal * y + centre * z
    before = (column < window[0] * z) << 1 | (row < window[1] * z) << 2
    return (z < near) | before | (column > window[2] * z) << 3 | (row > window[3] * z) << 4


@inlined
def as_tuples(pose: np.ndarray) -> tuple:
    """Return a [3, 4] transform as tuples of float32. Unlike an array, they need not be read again after a store."""
    return (
        (f32(pose[0, 0]), f32(pose[0, 1]), f32(pose[0, 2]), f32(pose[0, 3])),
        (f32(pose[1, 0]), f32(pose[1, 1]), f32(pose[1, 2]), f32(pose[1, 3])),
        (f32(pose[2, 0]), f32(pose[2, 1]), f32(pose[2, 2]), f32(pose[2, 3])),
    )


@inlined
def transform(pose: Any, x: Any, y: Any, z: Any) -> tuple:
    """Return a point, or a vector of points, moved by a [3, 4] transform."""
    x, y, z = rotate(pose, x, y, z)
    return x + pose[0][3], y + pose[1][3], z + pose[2][3]


@inlined
def rotate(pose: Any, x: Any, y: Any, z: Any) -> tuple:
    """Return a direction, or a vector of them, turned by a [3, 4] transform."""
    return (
        x * pose[0][0] + y * pose[0][1] + z * pose[0][2],
        x * pose[1][0] + y * pose[1][1] + z * pose[1][2],
        x * pose[2][0] + y * pose[2][1] + z * pose[2][2],
    )


@no_alloc
def draw_shape(
    shape: Any,
    level: int,
    pose: np.ndarray,
    focal: float,
    near: float,
    winding: float,
    window: np.ndarray,
    depth: np.ndarray,
    owner: np.ndarray,
    tiles: np.ndarray,
    screen: np.ndarray,
    batch: np.ndarray,
    drawn: np.ndarray,
    count: int,
) -> int:
    """Rasterise the shape's front faces. Append those that win a sample to `drawn[:count]`, and return its new length.

    `depth` holds 1/z, and `owner` an index into `drawn`; both are [size, size + PADDING, 4].
    `tiles` are as in `occlusion`. `screen` [V + PADDING, 4] and `batch` [BATCH_TABLE_SIZE] are scratch space.
    """
    first_point, point_count, first_face, face_count = shape.levels[level]
    points = pointer(shape.points + POINT_BYTES * first_point, np.float32)
    faces = pointer(shape.faces, np.int32)
    centre = len(depth) / 2
    limits = (f32(window[0]), f32(window[1]), f32(window[2]), f32(window[3]))
    _project(shape.points + POINT_BYTES * first_point, point_count, as_tuples(pose), focal, near, centre, screen)

    table = integers(batch)
    polygon = screen[point_count:]
    end = first_face + face_count
    for first in range(first_face, end, BATCH):
        small, large = set_up(
            shape.faces, first, min(BATCH, end - first), screen, winding, limits, depth.shape[1], batch
        )
        count = draw_small(batch, small, first, depth, owner, drawn, count)
        for index in range(large):
            face = first + table[LARGE + index]
            i, j, k = _face(faces, face)
            a, b, c = _points(screen, i, j, k)
            if min(a[2], b[2], c[2]) > 0:
                won = not is_hidden(a, b, c, tiles) and draw_large(
                    (a, b, c), winding, limits, depth, owner, batch, count
                )
            else:
                won = False
                corner_count = _clip(points, (i, j, k), pose, focal, near, centre, screen, polygon)
                for corner in range(2, corner_count):
                    a, b, c = _points(polygon, 0, corner - 1, corner)
                    won |= not is_hidden(a, b, c, tiles) and draw_large(
                        (a, b, c), winding, limits, depth, owner, batch, count
                    )
            drawn[count] = face
            count += won
    return count


@inlined
def _project(
    address: int, count: int, pose: tuple, focal: float, near: float, centre: float, screen: np.ndarray
) -> None:
    """Put the points at `address` on the screen. One that is nearer than the near plane gets a depth of -1."""
    for first in range(0, count, WIDTH):
        x, y, z, _ = load_rows(pointer(address + POINT_BYTES * first, np.float32), 3, 0, integers(LANES), 0, 1)
        x, y, z = transform(pose, x, y, z)
        inverse = fill(1.0) / z
        column = x * inverse * focal + centre
        row = y * inverse * focal + centre
        store_rows(floats(screen), 4, 0, first, (column, row, where(z >= near, inverse, -1.0), z))


@inlined
def _face(faces: Any, face: Any) -> tuple:
    """Return the indices of a face's three points."""
    return faces[4 * face], faces[4 * face + 1], faces[4 * face + 2]


@inlined
def _points(table: np.ndarray, i: Any, j: Any, k: Any) -> tuple:
    """Return three rows of `table` [V, 4], as tuples."""
    return (
        (table[i, 0], table[i, 1], table[i, 2]),
        (table[j, 0], table[j, 1], table[j, 2]),
        (table[k, 0], table[k, 1], table[k, 2]),
    )


@no_alloc
def _clip(
    points: Any,
    corners: tuple,
    pose: np.ndarray,
    focal: float,
    near: float,
    centre: float,
    screen: np.ndarray,
    polygon: np.ndarray,
) -> int:
    """Cut a triangle at the near plane. Fill `polygon` with points on the screen, and return how many."""
    count = 0
    for edge in range(3):
        start = corners[edge]
        end = corners[(edge + 1) % 3]
        if screen[start, 2] > 0:
            for axis in range(3):
                polygon[count, axis] = screen[start, axis]
            count += 1
        if (screen[start, 2] > 0) != (screen[end, 2] > 0):
            i = min(start, end)  # both triangles along an edge must cut it at the very same point
            j = max(start, end)
            a = transform(pose, points[3 * i], points[3 * i + 1], points[3 * i + 2])
            b = transform(pose, points[3 * j], points[3 * j + 1], points[3 * j + 2])
            share = min(max((near - a[2]) / (b[2] - a[2] + 1e-30), 0.0), 1.0)
            polygon[count, 0] = centre + focal * (a[0] + share * (b[0] - a[0])) / near
            polygon[count, 1] = centre + focal * (a[1] + share * (b[1] - a[1])) / near
            polygon[count, 2] = 1 / near
            count += 1
    return count
