"""How the fast engine's kernels are compiled. They call each other, so they share one cache."""

from pathlib import Path

import llvmlite.binding
import mujoco

from vla_rl.sim._jit import kernel

_SOURCES = [f"_cpu/{name}.py" for name in ("collisions", "constraints", "controller", "solver", "stepping")]
compiled = kernel(*_SOURCES, _nrt=True)
no_alloc = kernel(*_SOURCES, _nrt=False)  # for code that allocates nothing, and so need not count references
inlined = kernel(*_SOURCES, _nrt=False, forceinline=True)  # a call would copy every array of a tuple of them
approximate = kernel(*_SOURCES, _nrt=False, fastmath=True)  # for bounds, whose last digits do not matter

MUJOCO_LIBRARY = str(
    next(path for path in Path(mujoco.__file__).parent.iterdir() if path.name.startswith(("libmujoco.", "mujoco.dll")))
)
# Kernels call MuJoCo by symbol. Unlike calls through ctypes pointers, those can be cached.
llvmlite.binding.load_library_permanently(MUJOCO_LIBRARY)
