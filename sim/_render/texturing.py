"""Trilinear texturing, for a vector of fragments at a time. Compiled.

Texels are seldom in the cache, so lookups are first planned, and then fetched together. A "lookup" is the four texels
around each fragment in one level of one texture. Its weighted colours are added to three columns of sums: of a texel's
lowest byte, its lowest two, and all three. That takes no shifts, and `finish` parts the channels again.
"""

from typing import Any

import numpy as np

from vla_rl.sim._render.kernels import at_least, clamp, f32, floats, inlined, integers, no_alloc
from vla_rl.sim._render.simd import (
    WIDTH,
    as_bits,
    fill,
    float_bits,
    floor,
    gather,
    gather_pairs,
    load,
    pointer,
    prefetch,
    store,
    to_float,
    to_int,
    where,
)
from vla_rl.sim._render.textures import BORDER

MAX_LOOKUPS = 128
# A lookup's vectors: the indices of the upper and the lower left texel; how far across to the right ones each
# fragment lies; and the two rows' weights. Then come the texels' address, in two words, and the sums' place.
_UPPER, _LOWER, _ACROSS, _UPPER_WEIGHT, _LOWER_WEIGHT, _TEXELS, LOOKUP_SIZE = range(0, 7 * WIDTH, WIDTH)
_SUMS = _TEXELS + 2
_BYTES = (0xFF, 0xFFFF, 0xFFFFFF)


@inlined
def start(values: Any, sums: int, column: int, is_textured: Any) -> None:
    """Begin the sums at `values[sums]`, whose columns lie `column` apart. A fragment with no texture is white."""
    for part in range(3):
        store(values, sums + part * column, where(is_textured, 0.0, fill(f32(_BYTES[part]))))


@inlined
def plan(
    lookups: np.ndarray, count: int, shape: Any, sums: int, has_it: Any, place: tuple, along_x: tuple, along_y: tuple
) -> int:
    """Add the one or two lookups of the lanes that have this shape's texture, and return the new count.

    `place` is their u and v, from which a pixel's neighbours lie `along_x` and `along_y`. The other lanes hold
    leftovers, so whatever becomes an index is clamped.
    """
    width, height = shape.texture_size
    squared_step = at_least(_squared(along_x, width, height), _squared(along_y, width, height))
    squared_step = clamp(where(has_it, squared_step, 1.0), 1.0, f32(1 << 2 * (shape.mip_count - 1)))
    level = (float_bits(squared_step) - (127 << 23)) >> 16  # a float's bits are a piecewise linear log2. In 256ths
    blur = to_float(level & 255) * (1 / 256)
    first = gather(pointer(shape.mips, np.int32), (level >> 8) * 6)  # a row of `mips` is three int64
    widths = at_least(fill(int(width)) >> (level >> 8), 1)
    heights = at_least(fill(int(height)) >> (level >> 8), 1)
    place = (clamp(place[0] - floor(place[0]), 0.0, 1.0), clamp(place[1] - floor(place[1]), 0.0, 1.0))
    _plan_level(lookups[count], shape, sums, (first, widths, heights), place, where(has_it, fill(1.0) - blur, 0.0))
    if not as_bits(blur > 0.0):
        return count + 1
    first = where(blur > 0.0, first + (widths + BORDER) * (heights + 2), first)  # the last level has no next
    coarser = (first, at_least(widths >> 1, 1), at_least(heights >> 1, 1))
    _plan_level(lookups[count + 1], shape, sums, coarser, place, blur)
    return count + 2


@inlined
def _squared(step: tuple, width: Any, height: Any) -> Any:
    across = step[0] * width
    down = step[1] * height
    return across * across + down * down


@inlined
def _plan_level(lookup: np.ndarray, shape: Any, sums: int, level: tuple, place: tuple, weight: Any) -> None:
    first, width, height = level
    x = place[0] * to_float(width) + 0.5
    y = place[1] * to_float(height) + 0.5
    upper = first + to_int(y) * (width + BORDER) + to_int(x)
    lower_weight = (y - floor(y)) * weight
    store(integers(lookup), _UPPER, upper)
    store(integers(lookup), _LOWER, upper + width + BORDER)
    store(floats(lookup), _ACROSS, x - floor(x))
    store(floats(lookup), _UPPER_WEIGHT, weight - lower_weight)
    store(floats(lookup), _LOWER_WEIGHT, lower_weight)
    lookup[_TEXELS] = shape.texels & 0xFFFFFFFF
    lookup[_TEXELS + 1] = shape.texels >> 32
    lookup[_SUMS] = sums
    for lane in range(2 * WIDTH):
        prefetch(shape.texels + 4 * lookup[_UPPER + lane])


@no_alloc
def fetch(lookups: np.ndarray, count: int, values: Any, column: int) -> None:
    """Add the first `count` lookups to their sums."""
    for lookup in lookups[:count]:
        texels = pointer(np.int64(lookup[_TEXELS + 1]) << 32 | np.int64(np.uint32(lookup[_TEXELS])), np.int32)
        across = load(floats(lookup), _ACROSS)
        upper = load(floats(lookup), _UPPER_WEIGHT)
        lower = load(floats(lookup), _LOWER_WEIGHT)
        weights = (upper - upper * across, upper * across, lower - lower * across, lower * across)
        corners = gather_pairs(texels, integers(lookup), _UPPER) + gather_pairs(texels, integers(lookup), _LOWER)
        sums = lookup[_SUMS]
        for part in range(3):
            total = load(values, sums + part * column)
            for corner in range(4):
                total += to_float(corners[corner] & _BYTES[part]) * weights[corner]
            store(values, sums + part * column, total)


@inlined
def finish(values: Any, sums: int, column: int) -> tuple:
    """Return red, green and blue, from 0 to 255."""
    red = load(values, sums)
    red_green = load(values, sums + column)
    return red, (red_green - red) * (1 / 256), (load(values, sums + 2 * column) - red_green) * (1 / 65536)
