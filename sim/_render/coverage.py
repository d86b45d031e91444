"""Which samples a triangle on the screen covers, and whether it is the nearest there. Compiled."""

import math
from typing import Any

import numpy as np

from vla_rl.sim._render.kernels import at_least, at_most, f32, floats, inlined, integers, no_alloc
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
    to_float,
    to_int,
    where,
)

# OpenGL's four sample points in a pixel, and then those in each of two pixels side by side.
SAMPLES = np.array([[0.625, 0.125], [0.125, 0.375], [0.875, 0.625], [0.375, 0.875]])
_SAMPLE_X = (np.arange(2)[:, None] + SAMPLES[:, 0]).astype(f32).ravel()
_SAMPLE_Y = np.tile(SAMPLES[:, 1], 2).astype(f32)
_INSET = f32(0.124)  # no sample is nearer than this to its pixel's border
_SMALL_PIXELS = 16  # a larger triangle is set up alone, in double precision, and each of its rows has its own ends
_OVERLAP = 1e-6  # triangles are grown by this share, so that rounding leaves no gap between them
_FACE_BYTES = 16
_FACES_AHEAD = 96  # that are on their way into the cache
_SIGN_BIT = -(2**31)

# Faces are set up a batch at a time, in a table with a column for each of these. Weights are the barycentric ones of
# corners b and c, at the corner of the triangle's first pair of pixels. Depths are corner a's, and the others' from it.
BATCH = 512
_B, _B_DX, _B_DY, _C, _C_DX, _C_DY, _DEPTH, _B_DEPTH, _C_DEPTH = range(0, 9 * BATCH, BATCH)
_START, _PAIRS, _ROWS, _SMALL, LARGE, _SORTED = range(9 * BATCH, 15 * BATCH, BATCH)  # the last three are lists
_SIZES = 16  # by which small triangles are sorted: one to four pairs of pixels, by one to four rows
_SIZE_COUNTS = _SORTED + _SIZES * BATCH
_SPANS = _SORTED  # then free, for a large triangle's rows: a vector of their first pixels, one of their ends, and so on
BATCH_TABLE_SIZE = _SIZE_COUNTS + _SIZES


@no_alloc
def set_up(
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
        large += _append(table, LARGE + large, is_seen & ~is_small | is_cut, i)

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
def draw_small(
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
        table[_SORTED + size * BATCH + table[_SIZE_COUNTS + size]] = i
        table[_SIZE_COUNTS + size] += 1
        _send_for(depth, owner, table[_START + i] + pitch)

    sample_x = load(floats(_SAMPLE_X), 0)
    sample_y = load(floats(_SAMPLE_Y), 0)
    for size in range(_SIZES):
        for index in range(table[_SIZE_COUNTS + size]):
            i = table[_SORTED + size * BATCH + index]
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


@no_alloc
def draw_large(
    corners: tuple,
    winding: float,
    limits: tuple,
    depth: np.ndarray,
    owner: np.ndarray,
    batch: np.ndarray,
    triangle: int,
) -> bool:
    """Return whether the triangle won any sample. The small ones of `batch` must have been drawn."""
    a, b, c = corners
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
    b_top = (left - ax) * db_dx + (top - ay) * db_dy
    c_top = (left - ax) * dc_dx + (top - ay) * dc_dy
    rows = math.ceil(bottom) - top
    table = integers(batch)
    for row in range(0, rows, WIDTH):
        down = to_float(load(integers(LANES), 0) + row)
        span = (fill(0.0), fill(f32(right - left)))  # in pixels from `left`
        span = _narrow(span, down, b_top, db_dx, db_dy)
        span = _narrow(span, down, c_top, dc_dx, dc_dy)
        span = _narrow(span, down, 1 - b_top - c_top, -db_dx - dc_dx, -db_dy - dc_dy)
        store(table, _SPANS + 2 * row, to_int(span[0]) & -2)
        store(table, _SPANS + 2 * row + WIDTH, to_int(floor(span[1] * -1.0) * -1.0))

    won = fill(0)
    for row in range(rows):
        place = _SPANS + row + (row & -WIDTH)
        skipped = table[place]
        b_row = b_first + f32(row) * f32(db_dy)
        c_row = c_first + f32(row) * f32(dc_dy)
        depth_row = b_row * b_depth + (c_row * c_depth + a[2])
        x = fill(f32(skipped))
        start = 4 * ((top + row) * depth.shape[1] + left)
        for first in range(start + 4 * skipped, start + 4 * table[place + WIDTH], WIDTH):
            _send_for(depth, owner, first + 8 * depth.shape[1])
            inverse = x * depth_dx + depth_row
            won = won | _cover(x * db_dx + b_row, x * dc_dx + c_row, inverse, depth, owner, first, triangle)
            x += 2.0
    return as_bits(won > 0) != 0


@inlined
def _narrow(span: tuple, down: Any, weight: float, slope_x: float, slope_y: float) -> tuple:
    """Return the spans of the rows so far `down`, cut to where a weight is positive anywhere in a row's height."""
    low, high = span
    edge = down * f32(-slope_y / slope_x) + f32(-(weight + max(slope_y, 0.0)) / slope_x)
    if slope_x > 0:
        return at_most(at_least(edge, low), high), high
    if slope_x < 0:
        return low, at_least(at_most(edge, high), low)
    return span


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
