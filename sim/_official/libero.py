"""Import and start the official LIBERO. Call this module only inside a `Worker`."""

import io
import os
import pickle
import runpy
import sys
import tempfile
import types
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl._support.files import cache_dir
from vla_rl.sim._scenes.assets import package_dir
from vla_rl.sim.tasks import Task

_START_FILE_GLOBALS = {
    ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("_codecs", "encode"): str.encode,
}


def prepare_robosuite(opengl: bool) -> None:
    """Let robosuite import without its side effects: a file in /tmp, libGL, a forced GL back end."""
    if "robosuite" in sys.modules:
        return
    settings = runpy.run_path(str(package_dir("robosuite") / "macros.py"))
    settings = {name: value for name, value in settings.items() if name.isupper()}
    for name in ("robosuite.macros", "robosuite.macros_private", "cv2"):  # only robosuite's window needs cv2
        sys.modules[name] = types.ModuleType(name)
    vars(sys.modules["robosuite.macros"]).update(settings, MUJOCO_GPU_RENDERING=False, FILE_LOGGING_LEVEL=None)
    if not opengl:
        os.environ["MUJOCO_GL"] = "disable"
    elif os.environ.get("MUJOCO_GL", "").lower() != "osmesa":
        from vla_rl.sim._render.egl import select_device

        os.environ.update(MUJOCO_GL="egl", MUJOCO_EGL_DEVICE_ID=str(select_device()))
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # robosuite would take it for an EGL index


def import_libero(assets: Path, opengl: bool) -> None:
    """Import LIBERO, and point it at `assets`."""
    prepare_robosuite(opengl)
    os.environ["LIBERO_CONFIG_PATH"] = str(cache_dir() / "libero-config")  # or it asks on stdin, and writes in home
    import libero.libero

    libero.libero._assets_path_cache = str(assets)


def make_env(task: Task, cameras: tuple[str, ...] = (), image_size: int = 256) -> Any:
    """Return LIBERO's own environment, with the arguments that the published harnesses give it."""
    from libero.libero.envs.env_wrapper import ControlEnv

    def make(path: Path) -> Any:
        return ControlEnv(
            bddl_file_name=str(path),
            use_camera_obs=bool(cameras),
            has_offscreen_renderer=bool(cameras),
            camera_names=list(cameras) or ["agentview"],
            camera_heights=image_size,
            camera_widths=image_size,
        )

    if task.bddl is None:
        return make(package_dir("libero") / "libero" / "bddl_files" / str(task.suite) / f"{task.stem}.bddl")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "task.bddl"
        path.write_text(task.bddl, encoding="utf-8")
        try:
            return make(path)
        except Exception as error:  # LIBERO reports what it cannot place by whichever exception it meets
            cause = f"{type(error).__name__}: {error}"
            raise UserError(f"LIBERO cannot build {task.name} ({cause}). Check its regions and :init.") from None


class _ArrayUnpickler(pickle.Unpickler):
    """LIBERO's start files are pickles. This one may build an array, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        """Return one of the few names that an array needs."""
        if (module, name) not in _START_FILE_GLOBALS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return _START_FILE_GLOBALS[module, name]


def read_starts(path: Path) -> np.ndarray:
    """Return the states [50, 1 + nq + nv] in a start file."""
    try:
        with zipfile.ZipFile(path) as archive:
            pickled = io.BytesIO(archive.read("archive/data.pkl"))
        return np.array(_ArrayUnpickler(pickled).load(), dtype=np.float64)
    except (OSError, KeyError, EOFError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
        raise UserError(f"The start file {path} is damaged ({error}). Reinstall hf-libero.") from None


def official_starts(task: Task) -> np.ndarray:
    """Return the states [50, 1 + nq + nv] on which one of LIBERO's tasks is scored."""
    return read_starts(package_dir("libero") / "libero" / "init_files" / str(task.suite) / f"{task.stem}.pruned_init")
