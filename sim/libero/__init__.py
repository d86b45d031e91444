"""LIBERO's own interface, on the fast engine. In a script that was written for LIBERO, change only the imports:

```python
from vla_rl.sim.libero import OffScreenRenderEnv, benchmark, get_libero_path
```

Or change nothing, and run `python -m vla_rl.sim.libero SCRIPT.py`. docs/libero-scripts.md is the manual.
"""

from vla_rl.sim.libero import benchmark
from vla_rl.sim.libero._paths import get_assets_path, get_libero_path
from vla_rl.sim.libero.envs import DummyVectorEnv, OffScreenRenderEnv, SegmentationRenderEnv, SubprocVectorEnv

__all__ = [
    "DummyVectorEnv",
    "OffScreenRenderEnv",
    "SegmentationRenderEnv",
    "SubprocVectorEnv",
    "benchmark",
    "get_assets_path",
    "get_libero_path",
]
