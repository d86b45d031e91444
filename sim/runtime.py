"""What the simulator needs of this machine: a MuJoCo tier, LIBERO's assets, an EGL device, and cores.

It serves the package's own checks and benchmarks, and is no part of the stable API.
"""

from vla_rl.sim._render.egl import select_device as select_device
from vla_rl.sim._scenes.assets import asset_digests as asset_digests
from vla_rl.sim._scenes.assets import ensure_assets as ensure_assets
from vla_rl.sim._scenes.bundle import usable_cores as usable_cores
from vla_rl.sim._tier import check_engine as check_engine
from vla_rl.sim._tier import exact_python as exact_python
from vla_rl.sim._tier import tier as tier
