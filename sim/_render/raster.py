"""Visibility: which triangle is nearest at each of a pixel's four samples. Compiled.

View space is x right, y down, z forward. A point on the screen is x and y in pixels, and 1/z.
"""

import math
from typing import Any

import numpy as np

from vla_rl.sim._jit import kernel
from vla_rl.sim._render.meshes import CELLS
from vla_rl.sim._render.simd import as_bits, load, pointer, store, where

f32 = np.float32
_SOURCES = [f"_render/{name}.py" for name in ("simd", "raster", "shading", "pixels", "layers")]
_FAST_MATH = {"contract", "arcp", "nsz"}
compiled = kernel(*_SOURCES, fastmath=_FAST_MATH, _nrt=True)
# For code that allocates nothing. Numba otherwise counts references to every array, atomically, in the inner loops.
no_alloc = kernel(*_SOURCES, fastmath=_FAST_MATH, _nrt=False)
inlined = kernel(*_SOURCES, fastmath=_FAST_MATH, _nrt=False, forceinline=True)

# OpenGL's four sample points in a pixel, and then those in each of four pixels side by side.
SAMPLES = np.array([[0.625, 0.125], [0.125, 0.375], [0.875, 0.625], [0.375, 0.875]])
_SAMPLE_X = (np.arange(4)[:, None] + SAMPLES[:, 0]).astype(f32).ravel()
_SAMPLE_Y = np.tile(SAMPLES[:, 1], 4).astype(f32)
_INSET = f32(0.124)  # no sample is nearer than this to its pixel's border
_WIDE_PIXELS = 12  # wider triangles are worth finding each row's ends for
_OVERLAP = 1e-6  # triangles are grown by this share, so that rounding leaves no gap between them
PADDING = 4  # pixels past the end of each row of samples, for the last vector
_CELL_PIXELS = 1.7  # a mesh is drawn at the coarsest level whose cells look no larger than this
_BEHIND = 1  # the near plane's bit in an outcode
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
        ("texels", np.int64),  # the addresses of the arrays of `textures.pyramid`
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
FACE_BYTES = 16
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
    """Return a [3, 4] transform as tuples. They stay in registers, where an array is read again after every store."""
    return (
        (pose[0, 0], pose[0, 1], pose[0, 2], pose[0, 3]),
        (pose[1, 0], pose[1, 1], pose[1, 2], pose[1, 3]),
        (pose[2, 0], pose[2, 1], pose[2, 2], pose[2, 3]),
    )


@inlined
def transform(pose: Any, x: Any, y: Any, z: Any) -> tuple:
    """Return a point, moved by a [3, 4] transform."""
    return (
        pose[0][0] * x + pose[0][1] * y + pose[0][2] * z + pose[0][3],
        pose[1][0] * x + pose[1][1] * y + pose[1][2] * z + pose[1][3],
        pose[2][0] * x + pose[2][1] * y + pose[2][2] * z + pose[2][3],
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
    screen: np.ndarray,
    outcodes: np.ndarray,
    drawn: np.ndarray,
    count: int,
) -> int:
    """Rasterise the shape's front faces. Append those that win a sample to `drawn[:count]`, and return its new length.

    `depth` holds 1/z, and `owner` an index into `drawn`; both are [size, size + PADDING, 4].
    `screen` [V + 4, 3] and `outcodes` [V] are scratch space.
    """
    first_point, point_count, first_face, face_count = shape.levels[level]
    points = pointer(shape.points + POINT_BYTES * first_point, np.float32)
    faces = pointer(shape.faces, np.uint32)
    centre = len(depth) / 2
    bounds = (window[0], window[1], window[2], window[3])
    matrix = as_tuples(pose)
    for point in range(point_count):
        x, y, z = transform(matrix, points[3 * point], points[3 * point + 1], points[3 * point + 2])
        inverse = 1 / z
        screen[point, 0] = centre + focal * x * inverse
        screen[point, 1] = centre + focal * y * inverse
        screen[point, 2] = inverse if z >= near else -1.0
        outcodes[point] = _outcode(x, y, z, focal, near, centre, bounds)

    # Most faces are culled, in no predictable order. So a pass without branches lists the rest first: each face is
    # written, and the list's end moves on only for those that stay. Unsigned indices spare a check for negative ones.
    first = count
    end = count
    for face in range(first_face, first_face + face_count):
        i, j, k = _face(faces, face)
        a, b, c = _points(screen, i, j, k)
        is_front = ((b[0] - a[0]) * (c[1] - a[1]) - (c[0] - a[0]) * (b[1] - a[1])) * f32(winding) < 0
        drawn[np.uint32(end)] = face
        in_view = (outcodes[i] & outcodes[j] & outcodes[k]) == 0
        needs_clipping = (outcodes[i] | outcodes[j] | outcodes[k]) & _BEHIND == _BEHIND
        end += in_view & (is_front | needs_clipping)

    limits = (f32(window[0]), f32(window[1]), f32(window[2]), f32(window[3]))
    polygon = screen[point_count:]
    for candidate in range(first, end):
        face = drawn[np.uint32(candidate)]
        i, j, k = _face(faces, face)
        a, b, c = _points(screen, i, j, k)
        if min(a[2], b[2], c[2]) > 0:
            won = _triangle(a, b, c, winding, limits, depth, owner, count)
        else:
            won = False
            corner_count = _clip(points, (i, j, k), pose, focal, near, centre, screen, polygon)
            for corner in range(2, corner_count):
                a, b, c = _points(polygon, 0, corner - 1, corner)
                won |= _triangle(a, b, c, winding, limits, depth, owner, count)
        drawn[np.uint32(count)] = face
        count += won
    return count


@inlined
def _face(faces: Any, face: Any) -> tuple:
    """Return the indices of a face's three points."""
    return faces[4 * face], faces[4 * face + 1], faces[4 * face + 2]


@inlined
def _points(table: np.ndarray, i: Any, j: Any, k: Any) -> tuple:
    """Return three rows of `table` [V, 3], as tuples."""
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


@inlined
def _triangle(
    a: tuple, b: tuple, c: tuple, winding: float, limits: tuple, depth: np.ndarray, owner: np.ndarray, triangle: int
) -> bool:
    """Test four pixels at a time against the triangle's barycentric weights. Return whether it won any sample."""
    left = int(max(min(a[0], b[0], c[0]) + _INSET, limits[0]))
    top = int(max(min(a[1], b[1], c[1]) + _INSET, limits[1]))
    right = min(max(a[0], b[0], c[0]) - _INSET, limits[2])
    bottom = min(max(a[1], b[1], c[1]) - _INSET, limits[3])
    # Double precision, and corner a as the origin: corners cut by the near plane lie far off the screen.
    ax = np.float64(a[0])
    ay = np.float64(a[1])
    bx = b[0] - ax
    by = b[1] - ay
    cx = c[0] - ax
    cy = c[1] - ay
    area = bx * cy - cx * by
    if not area * winding < 0:
        return False

    # The slopes of the weights of corners b and c, and those weights at the samples of the first four pixels.
    db_dx = cy / area
    db_dy = -cx / area
    dc_dx = -by / area
    dc_dy = bx / area
    sample_x = load(pointer(_SAMPLE_X.ctypes.data, np.float32), 0)
    sample_y = load(pointer(_SAMPLE_Y.ctypes.data, np.float32), 0)
    b_first = sample_x * db_dx + sample_y * db_dy + ((left - ax) * db_dx + (top - ay) * db_dy)
    c_first = sample_x * dc_dx + sample_y * dc_dy + ((left - ax) * dc_dx + (top - ay) * dc_dy)

    depths = pointer(depth.ctypes.data, np.float32)
    owners = pointer(owner.ctypes.data, np.int32)
    won = 0
    for y in range(top, math.ceil(bottom)):
        b_row = b_first + f32(y - top) * f32(db_dy)
        c_row = c_first + f32(y - top) * f32(dc_dy)
        span = (0.0, np.float64(right - left))  # in pixels from `left`
        if right - left > _WIDE_PIXELS:
            b_start = (left - ax) * db_dx + (y - ay) * db_dy
            c_start = (left - ax) * dc_dx + (y - ay) * dc_dy
            span = _narrow(span, b_start, db_dx, db_dy)
            span = _narrow(span, c_start, dc_dx, dc_dy)
            span = _narrow(span, 1 - b_start - c_start, -db_dx - dc_dx, -db_dy - dc_dy)
        for x in range(left + int(span[0]), left + math.ceil(span[1]), 4):
            b_weight = b_row + f32(x - left) * f32(db_dx)
            c_weight = c_row + f32(x - left) * f32(dc_dx)
            inverse = b_weight * (b[2] - a[2]) + c_weight * (c[2] - a[2]) + a[2]
            first = 4 * (y * depth.shape[1] + x)
            inside = (b_weight > -_OVERLAP) & (c_weight > -_OVERLAP) & (b_weight + c_weight < 1 + _OVERLAP)
            nearer = inside & (inverse >= load(depths, first))
            store(depths, first, where(nearer, inverse, load(depths, first)))
            store(owners, first, where(nearer, triangle, load(owners, first)))
            won |= as_bits(nearer)
    return won != 0


@inlined
def _narrow(span: tuple, weight: float, slope_x: float, slope_y: float) -> tuple:
    """Return `span`, cut to where a weight is positive anywhere in the height of a row of pixels."""
    low, high = span
    edge = -(weight + max(slope_y, 0.0)) / slope_x
    if slope_x > 0:
        return min(max(low, edge), high), high
    if slope_x < 0:
        return low, max(min(high, edge), low)
    return span
