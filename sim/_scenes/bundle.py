"""Scene bundles: all that the engines need of a task, built once by the official packages and then cached.

A bundle is one .npz: a binary MuJoCo model without visual geoms (XML would lose inertia digits), the official starts,
and JSON that describes goal, placements and looks. Meshes and textures live in a store that all tasks share. Only the
version that wrote a binary model reads it, so the current tier has it as XML, with its inertias spelled out.
"""

import functools
import hashlib
import json
import os
import threading
import zipfile
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from vla_rl._support.console import progress, say
from vla_rl._support.errors import UserError
from vla_rl._support.files import atomic, cache_dir
from vla_rl.sim._scenes import plus_poses
from vla_rl.sim._scenes.assets import ensure_assets
from vla_rl.sim._scenes.start_files import read_starts
from vla_rl.sim._tier import EXACT_MUJOCO, exact_python, tier
from vla_rl.sim._worker import Worker
from vla_rl.sim.tasks import Task

FORMAT = 2  # part of the cache path, so a new format is built afresh
_MAX_BUILDERS = 4  # each takes about 1.5 GB


@dataclass(frozen=True, eq=False)
class Bundle:
    """One task's scene. A process holds one for each task, so bundles compare by identity."""

    task: Task
    model: mujoco.MjModel  # shared, so never written to
    starts: np.ndarray  # [N, 1 + nq + nv]: the official ones, or those of a user's start file
    meta: dict[str, Any]  # see `_official/export.py`
    xml: str  # the whole scene, for the OpenGL renderer

    def __reduce__(self) -> tuple:
        """Send only the task to a worker, which loads the bundle for its own tier from the cache."""
        return _load, (self.task, bundle_path(self.task))


def usable_cores() -> int:
    """Return how many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def scene_dir() -> Path:
    """Return the cache's folder for bundles of this format."""
    return cache_dir() / f"scenes-v{FORMAT}-mujoco-{EXACT_MUJOCO}"


def bundle_path(task: Task) -> Path:
    """Return where a task's bundle is cached. A user's task is named for its content."""
    if task.bddl is None:
        return scene_dir() / f"{task.variant.base if task.variant else task.name}.npz"
    digest = hashlib.sha256((task.bddl + (task.fork or "")).encode()).hexdigest()[:20]
    return scene_dir() / "custom" / f"{digest}.npz"


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """Write an .npz file, whole or not at all."""
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of a cached file. The zip format's checksums catch damage."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("a checksum differs")
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, NotImplementedError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"The cached file {path} is damaged ({error}). Delete {scene_dir()} to rebuild it.") from None


def load_bundles(tasks: Sequence[Task]) -> list[Bundle]:
    """Return each task's bundle, after building those that are not in the cache."""
    tier()  # refuses an unsupported MuJoCo
    missing = list({bundle_path(task): task for task in tasks if not bundle_path(task).exists()}.values())
    if missing:
        python = exact_python(f"The scene {missing[0].name} is not in {scene_dir()}. It")
        for fork in dict.fromkeys(task.fork for task in missing):
            _build([task for task in missing if task.fork == fork])
        if not bundle_path(missing[0]).exists():
            raise UserError(f"{python} builds scenes in another format. Install one release of vla-rl in both Pythons.")
    return [_load(task, bundle_path(task)) for task in tasks]


@functools.cache
def _load(task: Task, path: Path) -> Bundle:
    model, starts, meta, xml = _read(path)
    if task.starts_file:
        size = starts.shape[1]
        starts = read_starts(Path(task.starts_file))
        if starts.shape[1] != size:
            raise UserError(
                f"The states in {task.starts_file} have {starts.shape[1]} numbers, and the scene of {task.name} needs "
                f"{size}. Remove that file, or give the task that it was made for."
            )
    if task.variant and task.variant.arm:
        meta = meta | {"home": (meta["home"] + np.pad(plus_poses.home_offset(task.variant.arm), (0, 2))).tolist()}
    return Bundle(task, model, starts, meta, xml)


@functools.cache
def _read(path: Path) -> tuple[mujoco.MjModel, np.ndarray, dict[str, Any], str]:
    arrays = read_arrays(path)
    if tier() == "exact":
        model = mujoco.MjModel.from_binary_path("model.mjb", {"model.mjb": arrays["model"].tobytes()})
    else:
        meshes = {name: data.tobytes() for name, data in arrays.items() if name.startswith("mesh_")}
        model = mujoco.MjModel.from_xml_string(arrays["portable"].tobytes().decode(), meshes)
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_MULTICCD)  # on by default only since 3.8
    meta = json.loads(arrays["meta"].tobytes())
    return model, arrays["starts"], meta, arrays["xml"].tobytes().decode()


def _build(tasks: list[Task]) -> None:
    assets = ensure_assets()
    noun = "scene" if len(tasks) == 1 else "scenes"
    say(f"Building {len(tasks)} LIBERO {noun} into {scene_dir()}. This happens once.")
    queue = iter(tasks)
    stop = threading.Event()

    def work() -> None:
        worker = Worker("vla_rl.sim._official.export:Exporter", assets, tasks[0].fork)
        try:
            for task in queue:  # the builders share it
                if stop.is_set():
                    break
                worker.call("export", task)
                advance(task.name)
        finally:
            worker.close()

    builders = min(len(tasks), usable_cores(), _MAX_BUILDERS)
    with progress("Scenes", len(tasks)) as advance, ThreadPoolExecutor(builders) as pool:
        try:
            jobs = [pool.submit(work) for _ in range(builders)]
            for job in jobs:
                job.result()
        finally:
            stop.set()
