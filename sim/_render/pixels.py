"""From samples to pixels: corner colours times a trilinear texture, once for each triangle in a pixel. Compiled.

A "fragment" is one triangle's part of one pixel. Colours are packed as 0x00BBGGRR, and shares are in 256ths.
"""

from typing import Any

import numpy as np

from vla_rl.sim._render import texturing
from vla_rl.sim._render.kernels import at_least, at_most, clamp, compiled, f32, floats, inlined, integers, no_alloc
from vla_rl.sim._render.shading import COLOURS, FULL_LIGHT, LIGHT_BITS, MAPPING_SIZE, P0, P1, P2, TRIANGLE_SIZE, U, V
from vla_rl.sim._render.simd import (
    LANES,
    SET_COUNTS,
    SET_LANES,
    WIDTH,
    as_bits,
    fill,
    gather,
    load,
    load_rows,
    permute,
    prefetch,
    store,
    to_float,
    to_int,
    where,
)

MAX_SIZE = 1024
# One row of pixels is worked on in a table that holds its columns end to end. Each has an entry for each fragment.
_COLUMN = 4 * MAX_SIZE + 8 * WIDTH  # fragments in a row at most, with room for whole vectors past the last
_TRIANGLE = 0
_PIXEL = _COLUMN  # x, and in the two lowest bits the number of its samples less one
_B1 = 2 * _COLUMN  # floats: the triangle's barycentric weights
_B2 = 3 * _COLUMN
_SHARE = 4 * _COLUMN
_TEXEL = 5 * _COLUMN  # three columns of floats: see `texturing`
_RED_BLUE = 8 * _COLUMN  # both times the share
_GREEN_SHARE = 9 * _COLUMN  # green times the share, and the share itself
_RED_BLUE_SUM = 10 * _COLUMN  # these two have an entry for each pixel
_GREEN_SHARE_SUM = 11 * _COLUMN
_TABLE_SIZE = 12 * _COLUMN
_ALL_LANES = 0xFF
_AHEAD = 2 * WIDTH  # fragments whose triangles are on their way into the cache


@compiled
def resolve(
    shapes: np.ndarray,
    triangles: np.ndarray,
    mappings: np.ndarray,
    owner: np.ndarray,
    window: np.ndarray,
    reflection: np.ndarray,
    image: np.ndarray,
) -> None:
    """Average each pixel's samples into `image`, over what is already there where they are empty or translucent."""
    table = np.empty(_TABLE_SIZE, np.int32)
    table[_RED_BLUE_SUM:] = 0
    lookups = np.empty((texturing.MAX_LOOKUPS, texturing.LOOKUP_SIZE), np.int32)
    _resolve(shapes, triangles, mappings, owner, window, reflection, image, table, lookups)


@no_alloc
def _resolve(
    shapes: np.ndarray,
    triangles: np.ndarray,
    mappings: np.ndarray,
    owner: np.ndarray,
    window: np.ndarray,
    reflection: np.ndarray,
    image: np.ndarray,
    table: np.ndarray,
    lookups: np.ndarray,
) -> None:
    for y in range(window[1], window[3]):
        count, left, right = _list_fragments(owner[y], window[0], window[2], table)
        _interpolate(shapes, triangles, mappings, table, lookups, count, f32(y))
        _colour(triangles, reflection[y], table, count)
        _blend(table, count, left, right, image[y])


@no_alloc
def _list_fragments(owner: np.ndarray, left: int, right: int, row_table: np.ndarray) -> tuple:
    """List one row's fragments, and return how many there are, and the stretch of pixels that they lie in."""
    table = integers(row_table)
    count = 0
    first = right
    end = 0
    for x in range(left, right, WIDTH):
        a, b, c, d = load_rows(integers(owner), 4, 4 * x, integers(LANES), 0, 1)  # each pixel's four samples
        if not as_bits((a | b | c | d) > 0):
            continue
        first = min(first, x)
        end = x + WIDTH
        pixel = (load(integers(LANES), 0) + x) << 2
        if as_bits((a == b) & (a == c) & (a == d)) == _ALL_LANES:
            count = _append(table, count, a, pixel + 3)
            continue
        # A triangle is listed at the first sample that it owns, with the number of later ones.
        count = _append(table, count, a, pixel + _same(a, b) + _same(a, c) + _same(a, d))
        count = _append(table, count, where(b == a, 0, b), pixel + _same(b, c) + _same(b, d))
        count = _append(table, count, where((c == a) | (c == b), 0, c), pixel + _same(c, d))
        count = _append(table, count, where((d == a) | (d == b) | (d == c), 0, d), pixel)
    store(table, _TRIANGLE + count, fill(0))
    store(table, _PIXEL + count, fill(0))
    return count, first, end


@inlined
def _same(a: Any, b: Any) -> Any:
    return where(a == b, 1, fill(0))


@inlined
def _append(table: Any, count: int, triangles: Any, pixels: Any) -> Any:
    """Add the lanes that have a triangle to `count` fragments, and return the new count."""
    bits = as_bits(triangles > 0)
    lanes = load(integers(SET_LANES), WIDTH * np.int64(bits))
    store(table, _TRIANGLE + count, permute(triangles, lanes))
    store(table, _PIXEL + count, permute(pixels, lanes))
    return count + np.int64(SET_COUNTS[bits])


@no_alloc
def _interpolate(
    shapes: np.ndarray,
    triangles: np.ndarray,
    mappings: np.ndarray,
    row_table: np.ndarray,
    lookups: np.ndarray,
    count: int,
    y: Any,
) -> None:
    """Find each fragment's weights, share and texel, as at its pixel's centre, which may be outside the triangle."""
    table = integers(row_table)
    values = floats(row_table)
    rows = floats(triangles)
    planned = 0
    for i in range(0, count, WIDTH):
        is_one = _is_one_triangle(table, i)
        if not is_one:
            for later in range(i + _AHEAD, i + _AHEAD + WIDTH):
                prefetch(triangles.ctypes.data + 4 * TRIANGLE_SIZE * table[_TRIANGLE + later])
                prefetch(mappings.ctypes.data + 4 * MAPPING_SIZE * table[_TRIANGLE + later])
        pixel = load(table, _PIXEL + i)
        x = to_float(pixel >> 2)
        p0 = _quad(rows, TRIANGLE_SIZE, P0, table, i, is_one)
        p1 = _quad(rows, TRIANGLE_SIZE, P1, table, i, is_one)
        p2 = _quad(rows, TRIANGLE_SIZE, P2, table, i, is_one)
        scale = fill(1.0) / _at(p0, x, y)
        b1 = _at(p1, x, y) * scale
        b2 = _at(p2, x, y) * scale
        reach = p1[3]
        near1 = clamp(b1, reach * -1.0, reach + 1.0)
        near2 = clamp(b2, reach * -1.0, reach + 1.0 - at_least(near1, 0.0))
        store(values, _B1 + i, near1)
        store(values, _B2 + i, near2)
        store(table, _SHARE + i, to_int(to_float((pixel & 3) + 1 << 6) * p2[3]))

        textures = p0[3]
        texturing.start(values, _TEXEL + i, _COLUMN, textures >= 0.0)
        left = as_bits((textures >= 0.0) & (load(integers(LANES), 0) < count - i))
        if not left:
            continue
        u = _quad(floats(mappings), MAPPING_SIZE, U, table, i, is_one)
        v = _quad(floats(mappings), MAPPING_SIZE, V, table, i, is_one)
        along_x = _steps(u, v, (b1 * p0[0] - p1[0]) * scale, (b2 * p0[0] - p2[0]) * scale)
        along_y = _steps(u, v, (b1 * p0[1] - p1[1]) * scale, (b2 * p0[1] - p2[1]) * scale)
        place = (_at(u, near1, near2), _at(v, near1, near2))
        while left:  # seldom more than one texture
            lane = integers(SET_LANES)[WIDTH * np.int64(left)]
            index = rows[TRIANGLE_SIZE * table[_TRIANGLE + i + lane] + P0 + 3]
            has_it = textures == index
            shape = shapes[np.uint32(index)]
            planned = texturing.plan(lookups, planned, shape, _TEXEL + i, has_it, place, along_x, along_y)
            left &= ~as_bits(has_it)
        if planned > texturing.MAX_LOOKUPS - 2 * WIDTH:
            texturing.fetch(lookups, planned, values, _COLUMN)
            planned = 0
    texturing.fetch(lookups, planned, values, _COLUMN)


@no_alloc
def _colour(triangles: np.ndarray, reflection: np.ndarray, row_table: np.ndarray, count: int) -> None:
    table = integers(row_table)
    values = floats(row_table)
    for i in range(0, count, WIDTH):
        is_one = _is_one_triangle(table, i)
        colours = _quad(integers(triangles), TRIANGLE_SIZE, COLOURS, table, i, is_one)
        reflected = fill(0)
        if as_bits(colours[3] > 0):
            reflected = where(colours[3] > 0, gather(integers(reflection), load(table, _PIXEL + i) >> 2), 0)
        b1 = load(values, _B1 + i)
        b2 = load(values, _B2 + i)
        weights = (fill(1.0) - b1 - b2, b1, b2)
        texel = texturing.finish(values, _TEXEL + i, _COLUMN)
        red = _channel(colours, 0, weights, texel[0], reflected)
        green = _channel(colours, 1, weights, texel[1], reflected)
        blue = _channel(colours, 2, weights, texel[2], reflected)
        share = load(table, _SHARE + i)
        store(table, _RED_BLUE + i, (red | blue << 16) * share)
        store(table, _GREEN_SHARE + i, (green | 1 << 16) * share)


@inlined
def _is_one_triangle(table: Any, first: int) -> bool:
    return as_bits(load(table, _TRIANGLE + first) == table[_TRIANGLE + first]) == _ALL_LANES


@inlined
def _quad(source: Any, size: int, column: int, table: Any, first: int, is_one: bool) -> tuple:
    """Return four numbers of each fragment's triangle, from a table with rows of `size`."""
    if is_one:
        start = size * table[_TRIANGLE + first] + column
        return fill(source[start]), fill(source[start + 1]), fill(source[start + 2]), fill(source[start + 3])
    return load_rows(source, size, column, table, _TRIANGLE + first, 1)


@inlined
def _at(plane: tuple, first: Any, second: Any) -> Any:
    return plane[0] * first + (plane[1] * second + plane[2])


@inlined
def _steps(u: tuple, v: tuple, first: Any, second: Any) -> tuple:
    """Return how far u and v move when the weights move so far."""
    return u[0] * first + u[1] * second, v[0] * first + v[1] * second


@inlined
def _channel(colours: tuple, channel: int, weights: tuple, texel: Any, reflected: Any) -> Any:
    light = fill(0.0)
    for corner in range(3):
        light += to_float(colours[corner] >> LIGHT_BITS * channel & FULL_LIGHT) * weights[corner]
    value = to_int(clamp(light * (1 / FULL_LIGHT), 0.0, 1.0) * texel + 0.5)
    return at_most(value + (reflected >> 8 * channel & 255), 255)


@no_alloc
def _blend(row_table: np.ndarray, count: int, left: int, right: int, image_row: np.ndarray) -> None:
    """Add up each pixel's fragments. What their shares leave keeps its colour."""
    table = integers(row_table)
    for i in range(count):
        x = table[_PIXEL + i] >> 2
        table[_RED_BLUE_SUM + x] += table[_RED_BLUE + i]
        table[_GREEN_SHARE_SUM + x] += table[_GREEN_SHARE + i]
    for x in range(left, right, WIDTH):
        before = load(integers(image_row), x)
        green_share = load(table, _GREEN_SHARE_SUM + x)
        rest = fill(256) - (green_share >> 16)
        red_blue = load(table, _RED_BLUE_SUM + x) + (before & 0xFF00FF) * rest + 0x800080
        green = green_share + (before >> 8 & 255) * rest + 0x80
        store(integers(image_row), x, red_blue >> 8 & 0xFF00FF | green & 0xFF00)
        store(table, _RED_BLUE_SUM + x, fill(0))
        store(table, _GREEN_SHARE_SUM + x, fill(0))
