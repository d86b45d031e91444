"""Visibility: which triangle is nearest at each of a pixel's four samples. Compiled.

View space is x right, y down, z forward. A point on the screen is x and y in pixels, and 1/z.
"""

import math
from typing import Any

import numpy as np

from vla_rl.sim._jit import kernel
from vla_rl.sim._render.meshes import CELLS
from vla_rl.sim._render.simd import (
    LANES,
    SET_COUNTS,
    SET_LANES,
    WIDTH,
    as_bits,
    fill,
    float_bits,
    floor,
    load,
    load_rows,
    pointer,
    prefetch,
    store,
    store_rows,
    to_int,
    where,
)

f32 = np.float32
_SOURCES = [f"_render/{name}.py" for name in ("simd", "raster", "shading", "texturing", "pixels", "layers")]
_FAST_MATH = {"contract", "arcp", "nsz"}
compiled = kernel(*_SOURCES, fastmath=_FAST_MATH, _nrt=True)
# For code that allocates nothing. Numba otherwise counts references to every array, atomically, in the inner loops.
no_alloc = kernel(*_SOURCES, fastmath=_FAST_MATH, _nrt=False)
inlined = kernel(*_SOURCES, fastmath=_FAST_MATH, _nrt=False, forceinline=True)

# OpenGL's four sample points in a pixel, and then those in each of two pixels side by side.
SAMPLES = np.array([[0.625, 0.125], [0.125, 0.375], [0.875, 0.625], [0.375, 0.875]])
_SAMPLE_X = (np.arange(2)[:, None] + SAMPLES[:, 0]).astype(f32).ravel()
_SAMPLE_Y = np.tile(SAMPLES[:, 1], 2).astype(f32)
_INSET = f32(0.124)  # no sample is nearer than this to its pixel's border
_SMALL_PIXELS = 16  # a larger triangle is set up alone, in double precision, and each of its rows has its own ends
_OVERLAP = 1e-6  # triangles are grown by this share, so that rounding leaves no gap between them
PADDING = WIDTH  # pixels past the end of each row, and points or faces past the end of a mesh, for the last vector
_CELL_PIXELS = 1.7  # a mesh is drawn at the coarsest level whose cells look no larger than this
_ALL_PLANES = 31
_SIGN_BIT = -(2**31)

# Faces are set up a batch at a time, in a table with a column for each of these. Weights are the barycentric ones of
# corners b and c, at the corner of the triangle's first pair of pixels. Depths are corner a's, and the others' from it.
_BATCH = 512
_B, _B_DX, _B_DY, _C, _C_DX, _C_DY, _DEPTH, _B_DEPTH, _C_DEPTH = range(0, 9 * _BATCH, _BATCH)
_START, _PAIRS, _ROWS, _SMALL, _LARGE, _SORTED = range(9 * _BATCH, 15 * _BATCH, _BATCH)  # the last three are lists
_SIZES = 16  # by which small triangles are sorted: one to four pairs of pixels, by one to four rows
_SIZE_COUNTS = _SORTED + _SIZES * _BATCH
BATCH_TABLE_SIZE = _SIZE_COUNTS + _SIZES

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
_FACE_BYTES = 16
_FACES_AHEAD = 96  # that are on their way into the cache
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


@inlined
def integers(array: np.ndarray) -> Any:
    """Return a pointer to an array's memory, as int32. Numba drops a write through one that is not used again."""
    return pointer(array.ctypes.data, np.int32)


@inlined
def floats(array: np.ndarray) -> Any:
    """Return a pointer to an array's memory, as float32."""
    return pointer(array.ctypes.data, np.float32)


@inlined
def at_least(value: Any, low: Any) -> Any:
    """Return the larger in each lane. NaN, as from a triangle seen edge on, becomes `low`."""
    return where(value > low, value, low)


@inlined
def at_most(value: Any, high: Any) -> Any:
    """Return the smaller in each lane."""
    return where(value < high, value, high)


@inlined
def clamp(value: Any, low: Any, high: Any) -> Any:
    """Return the value in each lane, kept within bounds."""
    return at_most(at_least(value, low), high)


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
    batch: np.ndarray,
    drawn: np.ndarray,
    count: int,
) -> int:
    """Rasterise the shape's front faces. Append those that win a sample to `drawn[:count]`, and return its new length.

    `depth` holds 1/z, and `owner` an index into `drawn`; both are [size, size + PADDING, 4].
    `screen` [V + PADDING, 4] and `batch` [BATCH_TABLE_SIZE] are scratch space.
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
    for first in range(first_face, end, _BATCH):
        small, large = _set_up(
            shape.faces, first, min(_BATCH, end - first), screen, winding, limits, depth.shape[1], batch
        )
        count = _draw_small(batch, small, first, depth, owner, drawn, count)
        for index in range(large):
            face = first + table[_LARGE + index]
            i, j, k = _face(faces, face)
            a, b, c = _points(screen, i, j, k)
            if min(a[2], b[2], c[2]) > 0:
                won = _draw_large(a, b, c, winding, limits, depth, owner, count)
            else:
                won = False
                corner_count = _clip(points, (i, j, k), pose, focal, near, centre, screen, polygon)
                for corner in range(2, corner_count):
                    a, b, c = _points(polygon, 0, corner - 1, corner)
                    won |= _draw_large(a, b, c, winding, limits, depth, owner, count)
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


@no_alloc
def _set_up(
    address: int,
    first: int,
    count: int,
    screen: np.ndarray,
    winding: float,
    limits: tuple,
    pitch: int,
    batch: np.ndarray,
) -> tuple:
    """Fill the table for `count` of the faces at `address`. Return how many small and large ones may be seen."""
    table = integers(batch)
    values = floats(batch)
    faces = pointer(address, np.int32)
    lanes = load(integers(LANES), 0)
    small = 0
    large = 0
    for i in range(0, count, WIDTH):
        prefetch(address + _FACE_BYTES * (first + i + _FACES_AHEAD))
        prefetch(address + _FACE_BYTES * (first + i + _FACES_AHEAD + 4))
        ax, ay, a_depth, _ = load_rows(floats(screen), 4, 0, faces, 4 * (first + i), 4)
        bx, by, b_depth, _ = load_rows(floats(screen), 4, 0, faces, 4 * (first + i) + 1, 4)
        cx, cy, c_depth, _ = load_rows(floats(screen), 4, 0, faces, 4 * (first + i) + 2, 4)
        low_x, high_x = _extent(ax, bx, cx)
        low_y, high_y = _extent(ay, by, cy)
        farthest, nearest = _extent(a_depth, b_depth, c_depth)
        left = floor(at_least(low_x + _INSET, limits[0]) * 0.5) * 2.0
        top = floor(at_least(low_y + _INSET, limits[1]))
        width = at_most(high_x - _INSET, limits[2]) - left
        height = at_most(high_y - _INSET, limits[3]) - top
        area = (bx - ax) * (cy - ay) - (cx - ax) * (by - ay)

        exists = as_bits(lanes < count - i)
        is_whole = as_bits(farthest > 0.0)
        is_cut = as_bits(nearest > 0.0) & ~is_whole & exists
        is_seen = as_bits((area * winding < 0.0) & (width > 0.0) & (height > 0.0)) & is_whole & exists
        if not is_seen | is_cut:
            continue
        is_small = as_bits(at_least(high_x - low_x, high_y - low_y) < float(_SMALL_PIXELS)) & is_seen
        small += _append(table, _SMALL + small, is_small, i)
        large += _append(table, _LARGE + large, is_seen & ~is_small | is_cut, i)

        scale = fill(1.0) / area
        b_dx = (cy - ay) * scale
        b_dy = (ax - cx) * scale
        c_dx = (ay - by) * scale
        c_dy = (bx - ax) * scale
        store(values, _B + i, (left - ax) * b_dx + (top - ay) * b_dy + _OVERLAP)
        store(values, _B_DX + i, b_dx)
        store(values, _B_DY + i, b_dy)
        store(values, _C + i, (left - ax) * c_dx + (top - ay) * c_dy + _OVERLAP)
        store(values, _C_DX + i, c_dx)
        store(values, _C_DY + i, c_dy)
        store(values, _DEPTH + i, a_depth)
        store(values, _B_DEPTH + i, b_depth - a_depth)
        store(values, _C_DEPTH + i, c_depth - a_depth)
        store(table, _START + i, to_int(top * pitch + left) * 4)
        store(table, _PAIRS + i, to_int(floor(width * -0.5) * -1.0))
        store(table, _ROWS + i, to_int(floor(height * -1.0) * -1.0))
    return small, large


@inlined
def _extent(a: Any, b: Any, c: Any) -> tuple:
    return at_most(at_most(a, b), c), at_least(at_least(a, b), c)


@inlined
def _append(table: Any, end: int, bits: Any, first: int) -> Any:
    """Write `first` plus the number of each lane whose bit is set, from `end` on. Return how many those are."""
    store(table, end, load(integers(SET_LANES), WIDTH * np.int64(bits)) + first)
    return np.int64(SET_COUNTS[np.uint8(bits)])


@no_alloc
def _draw_small(
    batch: np.ndarray, small: int, first_face: int, depth: np.ndarray, owner: np.ndarray, drawn: np.ndarray, count: int
) -> int:
    """Draw a batch's small triangles, in the order of their sizes. In any other, no loop's end could be predicted."""
    table = integers(batch)
    values = floats(batch)
    pitch = 4 * depth.shape[1]
    for size in range(_SIZES):
        table[_SIZE_COUNTS + size] = 0
    for index in range(small):
        i = table[_SMALL + index]
        size = 4 * min(table[_PAIRS + i], 4) + min(table[_ROWS + i], 4) - 5
        table[_SORTED + size * _BATCH + table[_SIZE_COUNTS + size]] = i
        table[_SIZE_COUNTS + size] += 1
        _send_for(depth, owner, table[_START + i] + pitch)

    sample_x = load(floats(_SAMPLE_X), 0)
    sample_y = load(floats(_SAMPLE_Y), 0)
    for size in range(_SIZES):
        for index in range(table[_SIZE_COUNTS + size]):
            i = table[_SORTED + size * _BATCH + index]
            b_dx, b_dy, c_dx, c_dy = values[_B_DX + i], values[_B_DY + i], values[_C_DX + i], values[_C_DY + i]
            b_top = sample_x * b_dx + sample_y * b_dy + values[_B + i]
            c_top = sample_x * c_dx + sample_y * c_dy + values[_C + i]
            a_depth, b_depth, c_depth = values[_DEPTH + i], values[_B_DEPTH + i], values[_C_DEPTH + i]
            rows = table[_ROWS + i]
            start = table[_START + i]
            won = fill(0)
            for pair in range(table[_PAIRS + i]):
                b, c = b_top, c_top
                for row in range(rows):
                    inverse = b * b_depth + (c * c_depth + a_depth)
                    won = won | _cover(b, c, inverse, depth, owner, start + WIDTH * pair + pitch * row, count)
                    b += b_dy
                    c += c_dy
                b_top += b_dx + b_dx
                c_top += c_dx + c_dx
            drawn[np.uint32(count)] = first_face + i
            count += as_bits(won > 0) != 0
    return count


@inlined
def _send_for(depth: np.ndarray, owner: np.ndarray, sample: int) -> None:
    """A frame's samples do not fit in the cache."""
    prefetch(depth.ctypes.data + 4 * sample)
    prefetch(owner.ctypes.data + 4 * sample)


@inlined
def _cover(b: Any, c: Any, inverse: Any, depth: np.ndarray, owner: np.ndarray, first: int, triangle: int) -> Any:
    """Give a triangle the samples of two pixels at which it is nearest, and return `triangle` in their lanes, else 0.

    `b` and `c` are its weights there, plus `_OVERLAP`. Positive floats sort as their bits do, and a sample outside
    gets a sign bit. Depths and owners only grow, so a maximum does the work of a masked store, which is slow.
    """
    outside = (float_bits(b) | float_bits(c) | float_bits(fill(1 + 3 * _OVERLAP) - b - c)) & _SIGN_BIT
    offered = float_bits(inverse) | outside
    nearest = at_least(offered, load(integers(depth), first))
    won = where(nearest == offered, triangle, fill(0))
    store(integers(depth), first, nearest)
    store(integers(owner), first, at_least(won, load(integers(owner), first)))
    return won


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


@no_alloc
def _draw_large(
    a: tuple, b: tuple, c: tuple, winding: float, limits: tuple, depth: np.ndarray, owner: np.ndarray, triangle: int
) -> bool:
    """Return whether the triangle won any sample."""
    left = int(max(min(a[0], b[0], c[0]) + _INSET, limits[0])) // 2 * 2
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
    if not (area * winding < 0 and left < right):
        return False

    # The slopes of the weights of corners b and c, and those weights at the samples of the first two pixels.
    db_dx = cy / area
    db_dy = -cx / area
    dc_dx = -by / area
    dc_dy = bx / area
    sample_x = load(floats(_SAMPLE_X), 0)
    sample_y = load(floats(_SAMPLE_Y), 0)
    b_first = sample_x * db_dx + sample_y * db_dy + ((left - ax) * db_dx + (top - ay) * db_dy + _OVERLAP)
    c_first = sample_x * dc_dx + sample_y * dc_dy + ((left - ax) * dc_dx + (top - ay) * dc_dy + _OVERLAP)

    b_depth = b[2] - a[2]
    c_depth = c[2] - a[2]
    depth_dx = db_dx * b_depth + dc_dx * c_depth
    won = fill(0)
    for y in range(top, math.ceil(bottom)):
        b_row = b_first + f32(y - top) * f32(db_dy)
        c_row = c_first + f32(y - top) * f32(dc_dy)
        b_start = (left - ax) * db_dx + (y - ay) * db_dy
        c_start = (left - ax) * dc_dx + (y - ay) * dc_dy
        span = _narrow((0.0, np.float64(right - left)), b_start, db_dx, db_dy)  # in pixels from `left`
        span = _narrow(span, c_start, dc_dx, dc_dy)
        span = _narrow(span, 1 - b_start - c_start, -db_dx - dc_dx, -db_dy - dc_dy)
        depth_row = b_row * b_depth + (c_row * c_depth + a[2])
        skipped = int(span[0]) // 2 * 2
        x = fill(f32(skipped))
        start = 4 * (y * depth.shape[1] + left)
        for first in range(start + 4 * skipped, start + 4 * math.ceil(span[1]), WIDTH):
            _send_for(depth, owner, first + 8 * depth.shape[1])
            inverse = x * depth_dx + depth_row
            won = won | _cover(x * db_dx + b_row, x * dc_dx + c_row, inverse, depth, owner, first, triangle)
            x += 2.0
    return as_bits(won > 0) != 0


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
