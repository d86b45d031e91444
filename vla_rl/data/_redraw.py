"""Images for demonstrations that hold only the simulator's states."""

import functools
import tempfile
import threading
import xml.etree.ElementTree as ET
from pathlib import Path, PurePosixPath

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.sim._bundle import load_bundles
from vla_rl.sim._engine import arm_state
from vla_rl.sim._physics import fixture_bodies, simulator
from vla_rl.sim._render.cpu import CpuRenderer
from vla_rl.sim._render.view import Look, View
from vla_rl.sim.tasks import Task, resolve_tasks

_building = threading.Lock()  # a scene is built once, with a progress bar


def find_task(path: Path, header: dict[str, str]) -> Task:
    """The BDDL in the file's attributes, else LIBERO's task of that name, else a file of that name beside it."""
    if "(define" in (text := header.get("bddl_file_content", "")):  # often it is a printed file object instead
        return _task_from(text)
    named = PurePosixPath(header.get("bddl_file_name", "").replace("\\", "/"))
    stem = named.stem or path.stem.removesuffix("_demo")
    try:
        return resolve_tasks(f"{named.parent.name or path.parent.name}/{stem}")[0]
    except UserError:
        if not (beside := path.with_name(f"{stem}.bddl")).is_file():
            raise UserError(f"Its task is not one of LIBERO's. Put {beside.name} beside {path.name}.") from None
        return resolve_tasks(beside)[0]


class Scene:
    """A task, with its fixtures where they stood in the recording. A state is time, qpos and qvel."""

    def __init__(self, task: Task, model_file: str, states: np.ndarray) -> None:
        with _building:
            (self._bundle,) = load_bundles([task])
        model = self._bundle.model
        if states.shape[1:] != (size := 1 + model.nq + model.nv,) or not np.isfinite(states).all():
            raise UserError(f"The task's scene needs states of {size} finite numbers. Check that it is the right task.")
        try:
            root = ET.fromstring(model_file)
            bodies = {body.get("name"): body for body in root.iter("body")}
            fixtures = [bodies[model.body(body).name] for body in fixture_bodies(self._bundle.meta)]
        except (ET.ParseError, KeyError):
            raise UserError("Its model_file does not say where the task's fixtures stand.") from None
        # Another order of objects would fit the states' size, and draw each in another's place.
        joints = [joint.get("name") for joint in root.iterfind("worldbody//joint")]
        if joints != [model.joint(joint).name for joint in range(model.njnt)]:
            raise UserError("Its model_file has other objects than the task. Check that it is the right task.")
        poses = [f"{body.get('pos', '0 0 0')} {body.get('quat', '1 0 0 0')}".split() for body in fixtures]
        self._fixtures = np.array(poses, float).reshape(-1, 7)

    def draw(self, state: np.ndarray, camera: str, size: int) -> np.ndarray:
        qpos = state[1 : 1 + self._bundle.model.nq]
        lamps = [qpos[lamp["qpos"]] >= lamp["threshold"] for lamp in self._bundle.meta["visuals"]["lamps"]]
        return _renderer(camera, size).draw(self._bundle, View(qpos, self._fixtures, np.array(lamps, bool), Look()))[0]

    def arm(self, state: np.ndarray) -> np.ndarray:
        qpos, meta = state[1 : 1 + self._bundle.model.nq], self._bundle.meta
        with simulator(self._bundle) as sim:
            sim.pose(qpos, self._fixtures)
            return arm_state(sim.data.site_xpos[meta["grip_site"]], sim.data.xquat[meta["hand_body"]], qpos[7:9])


@functools.lru_cache(4)
def _renderer(camera: str, size: int) -> CpuRenderer:
    return CpuRenderer((camera,), size)


@functools.cache
def _task_from(text: str) -> Task:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bddl_file_content.bddl")
        path.write_text(text, encoding="utf-8")
        return resolve_tasks(path)[0]
