"""How the renderer's kernels are compiled, and the small ones that they all use."""

from typing import Any

import numpy as np

from vla_rl.sim._jit import kernel
from vla_rl.sim._render.simd import pointer, where

f32 = np.float32
_FILES = ("simd", "kernels", "coverage", "occlusion", "raster", "shading", "textures", "texturing", "pixels", "layers")
_SOURCES = [f"_render/{name}.py" for name in _FILES]
_FAST_MATH = {"contract", "arcp", "nsz"}
compiled = kernel(*_SOURCES, fastmath=_FAST_MATH, _nrt=True)
# For code that allocates nothing. Numba otherwise counts references to every array, atomically, in the inner loops.
no_alloc = kernel(*_SOURCES, fastmath=_FAST_MATH, _nrt=False)
inlined = kernel(*_SOURCES, fastmath=_FAST_MATH, _nrt=False, forceinline=True)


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
