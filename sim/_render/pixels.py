"""From samples to pixels: corner colours times a trilinear texture, once for each triangle in a pixel. Compiled.

A "fragment" is one triangle's part of one pixel. Colours are packed as 0x00BBGGRR.
"""

from typing import Any

import numpy as np

from vla_rl.sim._render.lanes import (
    WIDTH,
    as_bits,
    at,
    bits,
    fill,
    floor,
    gather,
    load,
    prefetch,
    store,
    to_float,
    to_int,
    where,
)
from vla_rl.sim._render.raster import compiled, f32, inlined, lean

MAX_SIZE = 1024
_COLUMN = 4 * MAX_SIZE + 5 * WIDTH  # fragments in a row at most, with room for whole vectors past the last
_X, _SHARE, _COLOUR, _RUN_NAME, _RUN_FIRST, _INTEGERS = (index * _COLUMN for index in range(6))
_RED, _GREEN, _BLUE, _U, _V, _STRIDE, _FLOATS = (index * _COLUMN for index in range(7))
_SHARES = np.array([0 if not total else 256 * own // total for total in range(5) for own in range(5)], np.int32)


@compiled
def resolve(
    shapes: np.ndarray,
    records: np.ndarray,
    slots: np.ndarray,
    owner: np.ndarray,
    window: np.ndarray,
    reflection: np.ndarray,
    image: np.ndarray,
) -> None:
    """Average each pixel's samples into `image`, over what is already there where they are empty or translucent."""
    _resolve(
        shapes,
        records,
        slots,
        owner,
        window,
        reflection,
        image,
        np.zeros(_INTEGERS, np.int32),
        np.zeros(_FLOATS, np.float32),
    )


@lean
def _resolve(
    shapes: np.ndarray,
    records: np.ndarray,
    slots: np.ndarray,
    owner: np.ndarray,
    window: np.ndarray,
    reflection: np.ndarray,
    image: np.ndarray,
    integer_space: np.ndarray,
    float_space: np.ndarray,
) -> None:
    integers, floats = at(integer_space.ctypes.data, np.int32), at(float_space.ctypes.data, np.float32)
    for y in range(window[1], window[3]):
        runs = _list_fragments(at(owner[y].ctypes.data, np.int32), window[0], window[2], integers)
        row, mirrored, first = at(image[y].ctypes.data, np.int32), at(reflection[y].ctypes.data, np.int32), 0
        for run in range(runs):
            slot = integers[_RUN_NAME + run] = slots[integers[_RUN_NAME + run]]
            prefetch(records.ctypes.data + slot * records.itemsize)
            prefetch(records.ctypes.data + slot * records.itemsize + records.itemsize - 1)
        for run in range(runs):
            record, end = records[integers[_RUN_NAME + run]], integers[_RUN_FIRST + run + 1]
            shape = shapes[record.owner]
            _interpolate(shape, record, integers, floats, integers[_RUN_FIRST + run], end, f32(y))
            if run + 1 < runs:  # neighbours of one shape share a texture, and so can share vectors
                following = records[integers[_RUN_NAME + run + 1]]
                if following.owner == record.owner and following.mirror == record.mirror:
                    continue
            _colour(shape, record.mirror, mirrored, integers, floats, first, end)
            _blend(row, integers, first, end, int(256 * shape.alpha))
            first = end


@inlined
def _list_fragments(owner: Any, left: int, right: int, integers: Any) -> int:
    """Fill the _X, _SHARE and _RUN columns, and return the number of runs: stretches of one triangle.

    A fragment's share is of the samples so far, so that blending a pixel's fragments in turn gives their mean.
    """
    total, runs, previous, x = 0, 0, 0, left
    while x < right:
        if x + 4 <= right and as_bits(load(owner, 4 * x) == previous) == 0xFFFF:  # four whole pixels go on with the run
            for step in range(4):
                integers[_X + total + step], integers[_SHARE + total + step] = x + step, 256
            total, x = total + 4 * (previous > 0), x + 4
            continue
        samples = load(owner, 4 * x)
        todo = np.int64(as_bits(samples > 0) & 15)
        seen = 4 - _count(todo)
        while todo:
            name = owner[4 * x + _count((todo & -todo) - 1)]
            same = np.int64(as_bits(samples == name) & 15)
            todo, seen = todo & ~same, seen + _count(same)
            integers[_X + total], integers[_SHARE + total] = x, _SHARES[np.uint32(5 * seen + _count(same))]
            integers[_RUN_NAME + runs], integers[_RUN_FIRST + runs] = name, total
            total, runs, previous = total + 1, runs + (name != previous), name
        previous, x = previous * (owner[4 * x + 3] > 0), x + 1
    integers[_RUN_FIRST + runs] = total
    return runs


@inlined
def _count(nibble: int) -> int:
    """How many of the four low bits are set."""
    return 0x4332322132212110 >> 4 * nibble & 15


@inlined
def _interpolate(shape: Any, record: Any, integers: Any, floats: Any, first: int, end: int, y: Any) -> None:
    """Colour and texture position at each pixel's centre, which may lie just outside the triangle."""
    p0, p1, p2, u, v = record.p0, record.p1, record.p2, record.u, record.v
    # A merged triangle stands for a patch of the surface: reaching beyond it would invent colours.
    low, high = (f32(0), f32(1)) if record.coarse else (f32(-1e3), f32(1e3))
    for i in range(first, end, WIDTH):
        x = to_float(load(integers, _X + i))
        scale = fill(1.0) / (x * p0[0] + (p0[1] * y + p0[2]))
        b1, b2 = (x * p1[0] + (p1[1] * y + p1[2])) * scale, (x * p2[0] + (p2[1] * y + p2[2])) * scale
        stride = fill(0.0)  # the larger squared step through the texture, in texels, for a pixel along x or along y
        for axis in range(2 if shape.mip_count else 0):
            d1, d2 = b1 * p0[axis] - p1[axis], b2 * p0[axis] - p2[axis]
            du, dv = (d1 * u[0] + d2 * u[1]) * shape.texture_size[0], (d1 * v[0] + d2 * v[1]) * shape.texture_size[1]
            stride = _at_least(du * du + dv * dv, stride)
        b1 = _clamp(b1, low, high)
        b2 = _clamp(b2, low, fill(high) - _at_least(b1, 0.0))
        store(floats, _STRIDE + i, stride * scale * scale)
        store(floats, _U + i, b1 * u[0] + b2 * u[1] + u[2])
        store(floats, _V + i, b1 * v[0] + b2 * v[1] + v[2])
        store(floats, _RED + i, b1 * record.red[0] + b2 * record.red[1] + record.red[2])
        store(floats, _GREEN + i, b1 * record.green[0] + b2 * record.green[1] + record.green[2])
        store(floats, _BLUE + i, b1 * record.blue[0] + b2 * record.blue[1] + record.blue[2])


@inlined
def _colour(shape: Any, mirror: bool, reflection: Any, integers: Any, floats: Any, first: int, end: int) -> None:
    """Fill the _COLOUR column. Lanes past `end` hold leftovers, so every index is clamped before it is used."""
    for i in range(first, end, WIDTH):
        texel = (
            _trilinear(shape, load(floats, _STRIDE + i), load(floats, _U + i), load(floats, _V + i))
            if shape.mip_count
            else fill(0xFFFFFF)
        )
        added = gather(reflection, load(integers, _X + i)) if mirror else fill(0)
        colour = fill(0)
        for channel in range(3):
            light, shift = _clamp(load(floats, _RED + channel * _COLUMN + i), 0.0, 1.0), 8 * channel
            value = to_int(light * to_float(texel >> shift & 255) + 0.5) + (added >> shift & 255)
            colour = colour | where(value < 255, value, 255) << shift
        store(integers, _COLOUR + i, colour)


@inlined
def _blend(row: Any, integers: Any, first: int, end: int, alpha: int) -> None:
    for i in range(first, end):
        x, share, colour = integers[_X + i], integers[_SHARE + i] * alpha >> 8, integers[_COLOUR + i]
        row[x] = colour if share == 256 else _mix(row[x], colour, share)


@inlined
def _mix(a: Any, b: Any, share: Any) -> Any:
    """From colour `a` toward `b`, by `share` 256ths. Red and blue lie far enough apart to share one product."""
    outer = ((a & 0xFF00FF) << 8) + ((b & 0xFF00FF) - (a & 0xFF00FF)) * share + 0x800080
    middle = ((a & 0xFF00) << 8) + ((b & 0xFF00) - (a & 0xFF00)) * share + 0x8000
    return outer >> 8 & 0xFF00FF | middle >> 8 & 0xFF00


@inlined
def _trilinear(shape: Any, stride: Any, u: Any, v: Any) -> Any:
    # A float's bits are a piecewise linear log2. The mip level, here in 256ths, is half of it.
    level = (bits(_clamp(stride, 1.0, 4.0 ** (shape.mip_count - 1))) - (127 << 23)) >> 16
    u, v = _clamp(u - floor(u), 0.0, 1.0), _clamp(v - floor(v), 0.0, 1.0)
    colour = _bilinear(shape, level >> 8, u, v)
    if as_bits(level > 0):
        colour = _mix(colour, _bilinear(shape, (level + 255) >> 8, u, v), level & 255)
    return colour


@inlined
def _bilinear(shape: Any, level: Any, u: Any, v: Any) -> Any:
    width = _at_least(fill(int(shape.texture_size[0])) >> level, 1)
    height = _at_least(fill(int(shape.texture_size[1])) >> level, 1)
    x, y = to_int(u * to_float(width << 8)) + 128, to_int(v * to_float(height << 8)) + 128
    (left, right), (upper, lower) = _neighbours(x >> 8, width), _neighbours(y >> 8, height)
    first, texels = gather(at(shape.mips, np.int32), level * 6), at(shape.texels, np.int32)
    upper, lower = first + upper * width, first + lower * width
    above = _mix(gather(texels, upper + left), gather(texels, upper + right), x & 255)
    return _mix(above, _mix(gather(texels, lower + left), gather(texels, lower + right), x & 255), y & 255)


@inlined
def _neighbours(index: Any, size: Any) -> tuple:
    """The texels before and at `index`, wrapped around."""
    return where(index > 0, index, size) - 1, where(index < size, index, 0)


@inlined
def _at_least(value: Any, low: Any) -> Any:
    """NaN, from a triangle seen edge on, becomes `low`."""
    return where(value > low, value, low)


@inlined
def _clamp(value: Any, low: Any, high: Any) -> Any:
    value = _at_least(value, low)
    return where(value < high, value, high)
