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
from vla_rl.sim._assets import ensure_assets
from vla_rl.sim._tier import EXACT_MUJOCO, exact_python, tier
from vla_rl.sim._worker import Worker
from vla_rl.sim.tasks import Task

FORMAT = 2  # part of the cache path, so a new format is built afresh
_MAX_BUILDERS = 4  # each takes about 1.5 GB


@dataclass(frozen=True, eq=False)
class Bundle:
    task: Task
    model: mujoco.MjModel  # shared, so never written to
    starts: np.ndarray  # [50, 1 + nq + nv]; no rows for a user's task
    meta: dict[str, Any]  # see _export.Exporter
    xml: str  # the whole scene, for the OpenGL renderer


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def scene_dir() -> Path:
    return cache_dir() / f"scenes-v{FORMAT}-mujoco-{EXACT_MUJOCO}"


def bundle_path(task: Task) -> Path:
    name = task.name if task.bddl is None else "custom/" + hashlib.sha256(task.bddl.encode()).hexdigest()[:20]
    return scene_dir() / f"{name}.npz"


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a cached file. The zip format's checksums catch damage."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("a checksum differs")
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, NotImplementedError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"The cached file {path} is damaged ({error}). Delete {scene_dir()} to rebuild it.") from None


def load_bundles(tasks: Sequence[Task]) -> list[Bundle]:
    tier()
    if missing := [task for task in tasks if not bundle_path(task).exists()]:
        python = exact_python(f"The scene {missing[0].name} is not in {scene_dir()}. It")
        _build(missing)
        if not bundle_path(missing[0]).exists():
            raise UserError(f"{python} builds scenes in another format. Install one release of vla-rl in both Pythons.")
    return [_load(task, bundle_path(task)) for task in tasks]


@functools.cache
def _load(task: Task, path: Path) -> Bundle:
    arrays = read_arrays(path)
    if tier() == "exact":
        model = mujoco.MjModel.from_binary_path("model.mjb", {"model.mjb": arrays["model"].tobytes()})
    else:
        meshes = {name: data.tobytes() for name, data in arrays.items() if name.startswith("mesh_")}
        model = mujoco.MjModel.from_xml_string(arrays["portable"].tobytes().decode(), meshes)
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_MULTICCD)  # on by default only since 3.8
    return Bundle(task, model, arrays["starts"], json.loads(arrays["meta"].tobytes()), arrays["xml"].tobytes().decode())


def _build(tasks: list[Task]) -> None:
    assets = ensure_assets()
    say(f"Building {len(tasks)} LIBERO scene{'s' * (len(tasks) > 1)} into {scene_dir()}. This happens once.")
    queue = iter(tasks)
    stop = threading.Event()

    def work() -> None:
        worker = Worker("vla_rl.sim._export:Exporter", assets)
        try:
            while not stop.is_set() and (task := next(queue, None)):
                worker.call("export", task)
                advance(task.name)
        finally:
            worker.close()

    builders = min(len(tasks), usable_cores(), _MAX_BUILDERS)
    with progress("Scenes", len(tasks)) as advance, ThreadPoolExecutor(builders) as pool:
        try:
            for job in [pool.submit(work) for _ in range(builders)]:
                job.result()
        finally:
            stop.set()
