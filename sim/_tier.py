"""The two MuJoCo tiers. Published scores hold only on the exact one, and MuJoCo Warp runs only on the current one.

LIBERO itself needs the exact tier, so the current one has another Python build its scenes and settle its starts.
"""

import os
import sys
from pathlib import Path

import mujoco

from vla_rl._support.errors import UserError, require

EXACT_MUJOCO = "3.3.2"
CURRENT_MUJOCO = "4.2"


def tier() -> str:
    """Return "exact" or "current", by the MuJoCo that is installed."""
    if mujoco.__version__ == EXACT_MUJOCO:
        return "exact"
    if mujoco.__version__.startswith(f"{CURRENT_MUJOCO}."):
        return "current"
    raise UserError(
        f"MuJoCo {mujoco.__version__} is not supported: LIBERO's physics, colours and scores change with the "
        f"version. Run: pip install mujoco=={EXACT_MUJOCO}"
    )


def exact_python(work: str = "LIBERO's scenes and starts") -> str:
    """Return the path of a Python of the exact tier. If there is none, the error names the `work` that needs it."""
    if tier() == "exact":
        return sys.executable
    python = Path(os.environ.get("VLA_RL_EXACT_PYTHON") or Path(sys.prefix).with_name(".venv") / "bin" / "python")
    if not python.is_file():
        raise UserError(
            f"{work} must come from MuJoCo {EXACT_MUJOCO}, and there is no {python}. Run scripts/setup-warp, or set "
            "VLA_RL_EXACT_PYTHON to a Python that has vla-rl[libero]."
        )
    return str(python)


def check_engine(engine: str, renderer: str = "cpu") -> None:
    """Refuse an engine or a renderer that this tier cannot run."""
    if engine == "warp":
        if tier() == "exact":
            raise UserError(
                "engine=warp needs the warp extra, and another MuJoCo. Run scripts/setup-warp, and use .venv-warp."
            )
        require("mujoco_warp", "warp")
    if renderer == "opengl" and engine != "official" and tier() != "exact":
        raise UserError("This MuJoCo's OpenGL draws other colours than LIBERO's. Leave out renderer, or use .venv.")
