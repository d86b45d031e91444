"""Whether a large triangle lies behind all that has been drawn, by a coarse copy of the depths. Compiled.

Each tile is a vector, whose least lane is 1/z of its farthest sample, or less. Depths only grow, so a tile that is out
of date is still safe.
"""

import numpy as np

from vla_rl.sim._render.kernels import at_most, compiled, floats, inlined, no_alloc
from vla_rl.sim._render.simd import WIDTH, as_bits, fill, load, store

_TILE = 16  # pixels


@compiled
def empty_tiles(size: int) -> np.ndarray:
    """Return tiles that hide nothing, for a frame of this size."""
    count = (size + _TILE - 1) // _TILE
    return np.zeros((count, count, WIDTH), np.float32)


@no_alloc
def measure(depth: np.ndarray, tiles: np.ndarray) -> None:
    """Bring `tiles` up to date."""
    size = len(depth)
    samples = floats(depth)
    values = floats(tiles)
    for row in range(len(tiles)):
        for column in range(len(tiles)):
            least = fill(np.inf)
            for y in range(_TILE * row, min(_TILE * (row + 1), size)):
                start = 4 * (y * depth.shape[1] + _TILE * column)
                for first in range(start, start + 4 * min(_TILE, size - _TILE * column), WIDTH):
                    least = at_most(least, load(samples, first))
                if as_bits(least == 0.0):
                    break
            store(values, WIDTH * (len(tiles) * row + column), least)


@inlined
def is_hidden(a: tuple, b: tuple, c: tuple, tiles: np.ndarray) -> bool:
    """Return whether a triangle on the screen is behind every tile that its bounding box touches."""
    nearest = max(a[2], b[2], c[2])
    left, right = _tiles_between(min(a[0], b[0], c[0]), max(a[0], b[0], c[0]), len(tiles))
    top, bottom = _tiles_between(min(a[1], b[1], c[1]), max(a[1], b[1], c[1]), len(tiles))
    for row in range(top, bottom):
        for column in range(left, right):
            if as_bits(fill(nearest) >= load(floats(tiles), WIDTH * (len(tiles) * row + column))):
                return False
    return True


@inlined
def _tiles_between(low: float, high: float, count: int) -> tuple:
    return int(min(max(low / _TILE, 0.0), count)), int(min(max(high / _TILE + 1, 0.0), count))
