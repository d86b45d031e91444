"""Import and start the official LIBERO. Call this module only inside a `Worker`."""

import importlib
import json
import os
import runpy
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl._support.files import cache_dir
from vla_rl.sim._official import vla_arena
from vla_rl.sim._scenes import bddl, pro
from vla_rl.sim._scenes.assets import package_dir
from vla_rl.sim._scenes.start_files import read_starts
from vla_rl.sim.tasks import Task

_FREE_JOINT = ({"type": "free", "damping": "0.0005"},)  # of every movable object
_USUAL_HOMES: dict[type, Any] = {}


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


def import_fork(fork: Path, opengl: bool) -> None:
    """Import a fork in LIBERO's place. Its settings are kept out of the user's home."""
    prepare_robosuite(opengl)
    package = bddl.fork_package(fork)
    assert package
    root = fork / package / package
    folders = {"benchmark_root": "", "bddl_files": "bddl_files", "init_states": "init_files", "assets": "assets"}
    with tempfile.TemporaryDirectory() as settings:
        paths = {key: str(root / folder) for key, folder in folders.items()}
        Path(settings, "config.yaml").write_text(json.dumps(paths))
        os.environ[f"{package.upper()}_CONFIG_PATH"] = settings
        vector_envs = f"{package}.{package}.envs.venv"  # they need the retired `gym`
        for name in (package, vector_envs):
            sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[package]).update(__path__=[str(fork / package)])
        vars(sys.modules[vector_envs]).update(SubprocVectorEnv=None, DummyVectorEnv=None)
        try:
            if package == "vla_arena":
                vla_arena.import_envs()
            else:
                importlib.import_module("libero.libero.envs")
        except Exception as error:  # it is the fork's own code that runs
            cause = f"{type(error).__name__}: {error}"
            raise UserError(f"The fork {fork} cannot be imported ({cause}). Install what it lacks.") from None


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
        return make(package_dir("libero") / "libero" / "bddl_files" / str(task.libero_suite) / f"{task.stem}.bddl")
    if task.suite in pro.SUITES:
        _add_pro_kinds(task.bddl)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "task.bddl"
        path.write_text(task.bddl, encoding="utf-8")
        try:
            return make(path)
        except Exception as error:  # LIBERO reports what it cannot place by whichever exception it meets
            cause = f"{type(error).__name__}: {error}"
            raise UserError(f"LIBERO cannot build {task.name} ({cause}). Check its files, regions and :init.") from None


def judge(env: Any, predicates: list[list[str]]) -> list[bool]:
    """Return the verdict of LIBERO's own code on each predicate."""
    try:
        return [bool(env._eval_predicate(words)) for words in predicates]
    except Exception as error:  # it reports an unknown predicate by a bare assertion
        raise UserError(
            f"The fork cannot judge this goal ({type(error).__name__}: {error}). Check its names."
        ) from None


def move_home(offset: np.ndarray | None) -> None:
    """Make the arms that are built from now on start from their usual pose, plus `offset` [7]."""
    from libero.libero.envs.robots import MountedPanda, OnTheGroundPanda

    for robot in (MountedPanda, OnTheGroundPanda):
        usual = _USUAL_HOMES.setdefault(robot, robot.init_qpos)
        robot.init_qpos = usual if offset is None else usual.fget(None) + offset


def _add_pro_kinds(text: str) -> None:
    """Teach LIBERO the objects of LIBERO-PRO's that this task has: each is one of its own, from another file."""
    from libero.libero.envs.base_object import OBJECTS_DICT
    from robosuite.models.objects import MujocoXMLObject

    def from_file(kind: str, like: type) -> type:
        def initialise(self: Any, name: str, joints: Any = _FREE_JOINT) -> None:
            like.__init__(self, name=name)  # type: ignore[misc]
            file = str(pro.object_file(kind))
            MujocoXMLObject.__init__(self, file, name, joints and [*joints], "all", duplicate_collision_geoms=False)

        return type(like.__name__, (like,), {"__init__": initialise})

    for kind, like in pro.KINDS.items():
        if kind in text and kind not in OBJECTS_DICT:
            OBJECTS_DICT[kind] = from_file(kind, OBJECTS_DICT[like])


def official_starts(task: Task) -> np.ndarray:
    """Return the states [50, 1 + nq + nv] on which one of LIBERO's tasks is scored."""
    folder = package_dir("libero") / "libero" / "init_files" / str(task.libero_suite)
    return read_starts(folder / f"{task.stem}.pruned_init")
