"""Reinforcement learning for vision-language-action policies.

Importing the package registers `vla_rl/Libero-v0` and loads neither torch nor the simulator. The public names are
those that docs/api.md lists; all others may change.
"""

import importlib.metadata
import importlib.util
from types import ModuleType

from vla_rl._support.errors import Unusable, UserError

__all__ = ["Unusable", "UserError", "__version__"]


def _register(gymnasium: ModuleType) -> None:
    gymnasium.register(
        "vla_rl/Libero-v0", "vla_rl.sim._single:SingleLiberoEnv", vector_entry_point="vla_rl.sim.env:LiberoEnv"
    )


# scripts/gpu-check runs from a checkout that is not installed, in a Python that may lack our dependencies.
try:
    __version__ = importlib.metadata.version("vla-rl")
except importlib.metadata.PackageNotFoundError:
    __version__ = "0+uninstalled"
else:
    if importlib.util.find_spec("gymnasium") is not None:
        import wrapt

        # Now if gymnasium is loaded, or else as it loads: importing it here would slow the command line's refusals.
        wrapt.register_post_import_hook(_register, "gymnasium")
