"""From samples to pixels: corner colours times a trilinear texture, once for each triangle in a pixel. Compiled.

A row of pixels goes through short loops, one after another, which is several times faster than one long loop.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from vla_rl.sim._render.raster import at, compiled, f32, inlined, lean

u32, u64 = np.uint32, np.uint64
MAX_SIZE = 1024
# The row's fragments, a column for each field. Constant offsets let the compiler see that columns never overlap.
_X, _WEIGHT, _RED, _GREEN, _BLUE, _U, _V, _STRIDE, _END = (column * (4 * MAX_SIZE + 80) for column in range(9))
_LANES = u64(0x00FF00FF00FF)


@compiled
def resolve(
    shapes: np.ndarray, records: np.ndarray, slots: np.ndarray, owner: np.ndarray, window: np.ndarray, reflection: np.ndarray, image: np.ndarray
) -> None:
    """Average each pixel's samples into `image`, over what is already there where they are empty or translucent."""
    fragments, runs = np.empty(_END, np.float32), np.empty((4 * MAX_SIZE + 2, 2), np.int32)
    sums = np.empty((len(image), 4), np.float32)
    for y in range(window[1], window[3]):
        sums[:] = 0
        count = _list_fragments(owner[4 * y : 4 * y + 4], window[0], window[2], fragments, runs)
        _shade_row(shapes, records, slots, runs[: count + 1], fragments.ctypes.data, f32(y), reflection[y], sums)
        _blend(sums, image[y])


@lean
def _list_fragments(owner: np.ndarray, left: int, right: int, fragments: np.ndarray, runs: np.ndarray) -> int:
    """Fill the _X and _WEIGHT columns. A run is a triangle and its first fragment; returns how many runs there are."""
    total, count, previous = 0, 0, 0
    for x in range(u32(left), u32(right)):
        names = (owner[0, x], owner[1, x], owner[2, x], owner[3, x])
        todo = (names[0] > 0) | (names[1] > 0) << 1 | (names[2] > 0) << 2 | (names[3] > 0) << 3
        while todo:
            name = names[0] if todo & 1 else names[1] if todo & 2 else names[2] if todo & 4 else names[3]
            same = (names[0] == name, names[1] == name, names[2] == name, names[3] == name)
            todo &= ~(same[0] | same[1] << 1 | same[2] << 2 | same[3] << 3)
            fragments[u32(_X + total)] = x
            fragments[u32(_WEIGHT + total)] = f32(same[0] + same[1] + same[2] + same[3]) * f32(0.25)
            runs[u32(count), 0], runs[u32(count), 1] = name, total
            total, count, previous = total + 1, count + (name != previous), name
    runs[count, 1] = total
    return count


@lean
def _shade_row(
    shapes: np.ndarray, records: np.ndarray, slots: np.ndarray, runs: np.ndarray, address: int, y: Any, reflection: np.ndarray, sums: np.ndarray
) -> None:
    fragments = at(address, np.float32)
    for run in range(len(runs) - 1):
        record = records[u32(slots[u32(runs[run, 0])])]
        _interpolate(shapes[record.owner], record, fragments, runs[run, 1], runs[run + 1, 1], y)
    for run in range(len(runs) - 1):
        record = records[u32(slots[u32(runs[run, 0])])]
        shape = shapes[record.owner]
        mips, texels, coarsest = at(shape.mips, np.int64), at(shape.texels, np.uint32), (shape.mip_count - 1) << 8
        alpha, mirror = shape.alpha, record.mirror
        for i in range(runs[run, 1], runs[run + 1, 1]):
            r, g, b = f32(255), f32(255), f32(255)
            if coarsest >= 0:
                # A float's bits are a piecewise linear log2. The mip level, in 256ths, is half of it.
                level = min(max((_bits(fragments[_STRIDE + i]) - (127 << 23)) >> 16, 0), coarsest)
                r, g, b = _trilinear(texels, mips, level, fragments[_U + i], fragments[_V + i])
            r, g, b, x = r * fragments[_RED + i], g * fragments[_GREEN + i], b * fragments[_BLUE + i], u32(fragments[_X + i])
            if mirror:
                r, g = min(r + f32(reflection[x, 0]), f32(255)), min(g + f32(reflection[x, 1]), f32(255))
                b = min(b + f32(reflection[x, 2]), f32(255))
            weight = fragments[_WEIGHT + i] * alpha
            sums[x, 0] += weight * r
            sums[x, 1] += weight * g
            sums[x, 2] += weight * b
            sums[x, 3] += weight


@inlined
def _interpolate(shape: Any, record: Any, fragments: Any, first: int, end: int, y: Any) -> None:
    """Colour and texture position at each pixel's centre, which may lie just outside the triangle."""
    p0, p1, p2, u, v = _copy(record.p0), _copy(record.p1), _copy(record.p2), _copy(record.u), _copy(record.v)
    red, green, blue, (width, height) = _copy(record.red), _copy(record.green), _copy(record.blue), shape.texture_size
    # A merged triangle stands for a patch of the surface: reaching beyond it would invent colours.
    low, high = (f32(0), f32(1)) if record.coarse else (f32(-1e3), f32(1e3))
    for i in range(first, end):
        x = fragments[_X + i]
        scale = f32(1) / _plane(p0, x, y)
        b1, b2 = _plane(p1, x, y) * scale, _plane(p2, x, y) * scale
        stride = f32(0)  # the larger squared step through the texture, in texels, for a pixel along x or along y
        for d1, d2 in ((p1[0] - b1 * p0[0], p2[0] - b2 * p0[0]), (p1[1] - b1 * p0[1], p2[1] - b2 * p0[1])):
            du, dv = (d1 * u[0] + d2 * u[1]) * width, (d1 * v[0] + d2 * v[1]) * height
            stride = max(stride, du * du + dv * dv)
        fragments[_STRIDE + i] = stride * scale * scale
        b1 = _clamp(b1, low, high)
        b2 = _clamp(b2, low, high - max(b1, f32(0)))
        s, t = _plane(u, b1, b2), _plane(v, b1, b2)
        fragments[_U + i], fragments[_V + i] = s - np.floor(s), t - np.floor(t)
        fragments[_RED + i] = _clamp(_plane(red, b1, b2), f32(0), f32(1))
        fragments[_GREEN + i] = _clamp(_plane(green, b1, b2), f32(0), f32(1))
        fragments[_BLUE + i] = _clamp(_plane(blue, b1, b2), f32(0), f32(1))


@lean
def _blend(sums: np.ndarray, row: np.ndarray) -> None:
    for x in range(len(row)):
        for channel in range(3):
            row[x, channel] = np.int32(sums[x, channel] + (f32(1) - sums[x, 3]) * f32(row[x, channel]) + f32(0.5))


@inlined
def _copy(plane: np.ndarray) -> tuple:
    return plane[0], plane[1], plane[2]


@inlined
def _plane(plane: tuple, x: Any, y: Any) -> Any:
    return plane[0] * x + (plane[1] * y + plane[2])


@inlined
def _clamp(value: Any, low: Any, high: Any) -> Any:
    """NaN, from a triangle seen edge on, becomes `low`."""
    value = value if value > low else low
    return value if value < high else high


@inlined
def _trilinear(texels: Any, mips: Any, level: int, u: Any, v: Any) -> tuple:
    texel = _bilinear(texels, mips, 3 * (level >> 8), u, v)
    if level & 255:
        share, coarser = u64(level & 255), _bilinear(texels, mips, 3 * (level >> 8) + 3, u, v)
        texel = (texel >> u64(8) & _LANES) * (u64(256) - share) + (coarser >> u64(8) & _LANES) * share
    unit = f32(1 / 256)
    return f32(np.uint16(texel)) * unit, f32(np.uint16(texel >> u64(32))) * unit, f32(np.uint16(texel >> u64(16))) * unit


@inlined
def _bilinear(texels: Any, mips: Any, entry: int, u: Any, v: Any) -> Any:
    """Red, blue and green, times 256, in three 16-bit lanes of one integer, so that one product weighs all three."""
    first, width, height = mips[entry], mips[entry + 1], mips[entry + 2]
    x, y = np.int32(u * f32(width << 8)) + 128, np.int32(v * f32(height << 8)) + 128
    right, down, x, y = x & 255, y & 255, x >> 8, y >> 8
    x0, x1 = (x if x else width) - 1, x if x < width else 0
    top, bottom = first + ((y if y else height) - 1) * width, first + (y if y < height else 0) * width
    both = (right * down + 128) >> 8
    upper = _tap(texels, top + x0, 256 - right - down + both) + _tap(texels, top + x1, right - both)
    return upper + _tap(texels, bottom + x0, down - both) + _tap(texels, bottom + x1, both)


@inlined
def _tap(texels: Any, index: int, weight: int) -> Any:
    packed = u64(texels[u64(index)])
    return ((packed | packed << u64(24)) & _LANES) * u64(weight)


@intrinsic
def _bits(context: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(types.int32))

    return types.int32(types.float32), build
