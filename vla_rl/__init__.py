"""Reinforcement learning for vision-language-action policies.

Importing the package registers `vla_rl/Libero-v0` and loads neither torch nor the simulator. The public names are
those that docs/api.md lists; all others may change.
"""

from importlib.metadata import version

import gymnasium

from vla_rl._support.errors import Unusable, UserError

__all__ = ["Unusable", "UserError", "__version__"]
__version__ = version("vla-rl")

gymnasium.register("vla_rl/Libero-v0", vector_entry_point="vla_rl.sim.env:LiberoEnv")
