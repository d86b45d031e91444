"""From samples to pixels: corner colours times a trilinear texture, once for each triangle in a pixel. Compiled.

A "fragment" is one triangle's part of one pixel, and a "run" is a stretch of one triangle's fragments in a row of
pixels. Colours are packed as 0x00BBGGRR, and shares are in 256ths.
"""

from typing import Any

import numpy as np

from vla_rl.sim._render.raster import compiled, f32, inlined, no_alloc
from vla_rl.sim._render.simd import (
    WIDTH,
    as_bits,
    fill,
    float_bits,
    floor,
    gather,
    load,
    pointer,
    prefetch,
    store,
    to_float,
    to_int,
    where,
)

MAX_SIZE = 1024
# One row of pixels is worked on in two tables, `integers` and `floats`, which hold their columns end to end.
_COLUMN = 4 * MAX_SIZE + 5 * WIDTH  # fragments in a row at most, with room for whole vectors past the last
_X, _SHARE, _COLOUR, _RUN_TRIANGLE, _RUN_FIRST, _INTEGERS_SIZE = range(0, 6 * _COLUMN, _COLUMN)
_RED, _GREEN, _BLUE, _U, _V, _TEXEL_STEP, _FLOATS_SIZE = range(0, 7 * _COLUMN, _COLUMN)
# At 5 * total + own: the share that `own` samples are of `total`.
_SHARES = np.array([256 * own // total if total else 0 for total in range(5) for own in range(5)], np.int32)
_ALL_LANES = 0xFFFF
_FIRST_PIXEL = 0xF  # its four lanes


@compiled
def resolve(
    shapes: np.ndarray,
    triangles: np.ndarray,
    slots: np.ndarray,
    owner: np.ndarray,
    window: np.ndarray,
    reflection: np.ndarray,
    image: np.ndarray,
) -> None:
    """Average each pixel's samples into `image`, over what is already there where they are empty or translucent."""
    integers = np.zeros(_INTEGERS_SIZE, np.int32)
    floats = np.zeros(_FLOATS_SIZE, np.float32)
    _resolve(shapes, triangles, slots, owner, window, reflection, image, integers, floats)


@no_alloc
def _resolve(
    shapes: np.ndarray,
    triangles: np.ndarray,
    slots: np.ndarray,
    owner: np.ndarray,
    window: np.ndarray,
    reflection: np.ndarray,
    image: np.ndarray,
    integer_table: np.ndarray,
    float_table: np.ndarray,
) -> None:
    integers = pointer(integer_table.ctypes.data, np.int32)
    floats = pointer(float_table.ctypes.data, np.float32)
    for y in range(window[1], window[3]):
        runs = _list_fragments(pointer(owner[y].ctypes.data, np.int32), window[0], window[2], integers)
        image_row = pointer(image[y].ctypes.data, np.int32)
        reflection_row = pointer(reflection[y].ctypes.data, np.int32)
        for run in range(runs):
            slot = slots[integers[_RUN_TRIANGLE + run]]
            integers[_RUN_TRIANGLE + run] = slot
            address = triangles.ctypes.data + slot * triangles.itemsize
            prefetch(address)
            prefetch(address + triangles.itemsize - 1)

        first = 0  # of the fragments that have yet to be coloured
        for run in range(runs):
            triangle = triangles[integers[_RUN_TRIANGLE + run]]
            end = integers[_RUN_FIRST + run + 1]
            shape = shapes[triangle.shape_index]
            _interpolate(shape, triangle, integers, floats, integers[_RUN_FIRST + run], end, f32(y))
            if run + 1 < runs:  # neighbours of one shape share a texture, and so can share vectors
                following = triangles[integers[_RUN_TRIANGLE + run + 1]]
                if following.shape_index == triangle.shape_index and following.mirror == triangle.mirror:
                    continue
            _colour(shape, triangle.mirror, reflection_row, integers, floats, first, end)
            _blend(image_row, integers, first, end, int(256 * shape.alpha))
            first = end


@inlined
def _list_fragments(owner: Any, left: int, right: int, integers: Any) -> int:
    """Fill the _X, _SHARE and _RUN columns for one row of pixels, and return the number of runs.

    A fragment's share is of the samples so far, so that blending a pixel's fragments in turn gives their mean.
    """
    fragments = 0
    runs = 0
    previous = 0  # the triangle of the run that is under way, or 0
    x = left
    while x < right:
        if x + 4 <= right and as_bits(load(owner, 4 * x) == previous) == _ALL_LANES:  # four whole pixels go on alike
            for step in range(4):
                integers[_X + fragments + step] = x + step
                integers[_SHARE + fragments + step] = 256
            if previous > 0:
                fragments += 4
            x += 4
            continue
        samples = load(owner, 4 * x)
        remaining = np.int64(as_bits(samples > 0) & _FIRST_PIXEL)  # a bit for each sample that is not yet listed
        counted = 4 - _count_bits(remaining)  # empty samples keep the image's colour
        while remaining:
            lowest = _count_bits((remaining & -remaining) - 1)
            triangle = owner[4 * x + lowest]
            own = np.int64(as_bits(samples == triangle) & _FIRST_PIXEL)
            remaining &= ~own
            counted += _count_bits(own)
            integers[_X + fragments] = x
            integers[_SHARE + fragments] = _SHARES[np.uint32(5 * counted + _count_bits(own))]
            # A run is always written, and counted only if it is new: a branch here would often be mispredicted.
            integers[_RUN_TRIANGLE + runs] = triangle
            integers[_RUN_FIRST + runs] = fragments
            runs += triangle != previous
            fragments += 1
            previous = triangle
        if owner[4 * x + 3] <= 0:
            previous = 0
        x += 1
    integers[_RUN_FIRST + runs] = fragments
    return runs


@inlined
def _count_bits(nibble: int) -> int:
    """Return how many of the four low bits are set. The constant is a table of the 16 answers."""
    return 0x4332322132212110 >> 4 * nibble & 15


@inlined
def _interpolate(shape: Any, triangle: Any, integers: Any, floats: Any, first: int, end: int, y: Any) -> None:
    """Fill `floats` with the colour and texture position at each pixel's centre, which may be outside the triangle."""
    p0 = triangle.p0
    p1 = triangle.p1
    p2 = triangle.p2
    u = triangle.u
    v = triangle.v
    # A coarse triangle stands for a patch of the surface: reaching beyond it would invent colours.
    low = f32(0) if triangle.coarse else f32(-1e3)
    high = f32(1) if triangle.coarse else f32(1e3)
    for i in range(first, end, WIDTH):
        x = to_float(load(integers, _X + i))
        scale = fill(1.0) / (x * p0[0] + (p0[1] * y + p0[2]))
        b1 = (x * p1[0] + (p1[1] * y + p1[2])) * scale
        b2 = (x * p2[0] + (p2[1] * y + p2[2])) * scale
        step = fill(0.0)  # the larger squared step through the texture, in texels, for a pixel along x or along y
        if shape.mip_count:
            for axis in range(2):
                d1 = b1 * p0[axis] - p1[axis]
                d2 = b2 * p0[axis] - p2[axis]
                du = (d1 * u[0] + d2 * u[1]) * shape.texture_size[0]
                dv = (d1 * v[0] + d2 * v[1]) * shape.texture_size[1]
                step = _at_least(du * du + dv * dv, step)
        b1 = _clamp(b1, low, high)
        b2 = _clamp(b2, low, fill(high) - _at_least(b1, 0.0))
        store(floats, _TEXEL_STEP + i, step * scale * scale)
        store(floats, _U + i, b1 * u[0] + b2 * u[1] + u[2])
        store(floats, _V + i, b1 * v[0] + b2 * v[1] + v[2])
        store(floats, _RED + i, b1 * triangle.red[0] + b2 * triangle.red[1] + triangle.red[2])
        store(floats, _GREEN + i, b1 * triangle.green[0] + b2 * triangle.green[1] + triangle.green[2])
        store(floats, _BLUE + i, b1 * triangle.blue[0] + b2 * triangle.blue[1] + triangle.blue[2])


@inlined
def _colour(shape: Any, mirror: bool, reflection: Any, integers: Any, floats: Any, first: int, end: int) -> None:
    """Fill the _COLOUR column. Lanes past `end` hold leftovers, so every index is clamped before it is used."""
    for i in range(first, end, WIDTH):
        if shape.mip_count:
            texel = _trilinear(shape, load(floats, _TEXEL_STEP + i), load(floats, _U + i), load(floats, _V + i))
        else:
            texel = fill(0xFFFFFF)
        reflected = gather(reflection, load(integers, _X + i)) if mirror else fill(0)
        colour = fill(0)
        for channel in range(3):
            shift = 8 * channel
            light = _clamp(load(floats, _RED + channel * _COLUMN + i), 0.0, 1.0)
            value = to_int(light * to_float(texel >> shift & 255) + 0.5) + (reflected >> shift & 255)
            colour = colour | where(value < 255, value, 255) << shift
        store(integers, _COLOUR + i, colour)


@inlined
def _blend(image_row: Any, integers: Any, first: int, end: int, alpha: int) -> None:
    for i in range(first, end):
        x = integers[_X + i]
        share = integers[_SHARE + i] * alpha >> 8
        colour = integers[_COLOUR + i]
        image_row[x] = colour if share == 256 else _mix(image_row[x], colour, share)


@inlined
def _mix(a: Any, b: Any, share: Any) -> Any:
    """Return colour `a`, moved toward `b` by `share`. Red and blue lie far enough apart to share one product."""
    red_blue = ((a & 0xFF00FF) << 8) + ((b & 0xFF00FF) - (a & 0xFF00FF)) * share + 0x800080
    green = ((a & 0xFF00) << 8) + ((b & 0xFF00) - (a & 0xFF00)) * share + 0x8000
    return red_blue >> 8 & 0xFF00FF | green >> 8 & 0xFF00


@inlined
def _trilinear(shape: Any, squared_step: Any, u: Any, v: Any) -> Any:
    # A float's bits are a piecewise linear log2. The mip level, here in 256ths, is half of it.
    level = (float_bits(_clamp(squared_step, 1.0, 4.0 ** (shape.mip_count - 1))) - (127 << 23)) >> 16
    u = _clamp(u - floor(u), 0.0, 1.0)
    v = _clamp(v - floor(v), 0.0, 1.0)
    colour = _bilinear(shape, level >> 8, u, v)
    if as_bits(level > 0):
        colour = _mix(colour, _bilinear(shape, (level + 255) >> 8, u, v), level & 255)
    return colour


@inlined
def _bilinear(shape: Any, level: Any, u: Any, v: Any) -> Any:
    width = _at_least(fill(int(shape.texture_size[0])) >> level, 1)
    height = _at_least(fill(int(shape.texture_size[1])) >> level, 1)
    x = to_int(u * to_float(width << 8)) + 128  # in 256ths of a texel
    y = to_int(v * to_float(height << 8)) + 128
    left, right = _neighbours(x >> 8, width)
    upper, lower = _neighbours(y >> 8, height)
    first = gather(pointer(shape.mips, np.int32), level * 6)  # a row of `mips` is three int64
    texels = pointer(shape.texels, np.int32)
    upper_row = first + upper * width
    lower_row = first + lower * width
    above = _mix(gather(texels, upper_row + left), gather(texels, upper_row + right), x & 255)
    below = _mix(gather(texels, lower_row + left), gather(texels, lower_row + right), x & 255)
    return _mix(above, below, y & 255)


@inlined
def _neighbours(index: Any, size: Any) -> tuple:
    """Return the texels before and at `index`, wrapped around."""
    return where(index > 0, index, size) - 1, where(index < size, index, 0)


@inlined
def _at_least(value: Any, low: Any) -> Any:
    """NaN, from a triangle seen edge on, becomes `low`."""
    return where(value > low, value, low)


@inlined
def _clamp(value: Any, low: Any, high: Any) -> Any:
    value = _at_least(value, low)
    return where(value < high, value, high)
