"""Frames and arm states for demonstrations that hold only the simulator's states.

It serves the package's own readers of data, and is no part of the stable API.
"""

import functools
import threading
import xml.etree.ElementTree as ET

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.sim._arrays import arm_state
from vla_rl.sim._render.cpu import CpuRenderer
from vla_rl.sim._render.view import Appearance, View, lit_lamps
from vla_rl.sim._scenes.bundle import Bundle, load_bundles
from vla_rl.sim._scenes.physics import fixture_bodies, simulator
from vla_rl.sim.tasks import Task

_building = threading.Lock()  # a scene is built once, with a progress bar


class RecordedScene:
    """A task, with its fixtures where they stood in a recording.

    `model_file` is the recording's MuJoCo XML. `states` is [T, 1 + nq + nv]: time, qpos and qvel.
    """

    def __init__(self, task: Task, model_file: str, states: np.ndarray) -> None:
        with _building:
            (self._bundle,) = load_bundles([task])
        model = self._bundle.model
        size = 1 + model.nq + model.nv
        if states.shape[1:] != (size,) or not np.isfinite(states).all():
            raise UserError(f"The task's scene needs states of {size} finite numbers. Check that it is the right task.")
        self._fixtures = _recorded_fixtures(self._bundle, model_file)

    def draw(self, state: np.ndarray, camera: str, size: int) -> np.ndarray:
        """Return what `camera` sees in one state: uint8 [size, size, 3], upright."""
        qpos = self._qpos(state)
        view = View(qpos, self._fixtures, lit_lamps(self._bundle.meta, qpos), Appearance())
        return _renderer(camera, size).draw(self._bundle, view)[0]

    def arm(self, state: np.ndarray) -> np.ndarray:
        """Return the eight numbers that `LiberoEnv` observes as `state`."""
        qpos = self._qpos(state)
        meta = self._bundle.meta
        with simulator(self._bundle) as sim:
            sim.pose(qpos, self._fixtures)
            return arm_state(sim.data.site_xpos[meta["grip_site"]], sim.data.xquat[meta["hand_body"]], qpos[7:9])

    def _qpos(self, state: np.ndarray) -> np.ndarray:
        return state[1 : 1 + self._bundle.model.nq]


def _recorded_fixtures(bundle: Bundle, model_file: str) -> np.ndarray:
    """Return the fixtures' poses [F, 7] in a recording's XML, after checking that it shows this task's scene."""
    model = bundle.model
    try:
        root = ET.fromstring(model_file)
        bodies = {body.get("name"): body for body in root.iter("body")}
        fixtures = [bodies[model.body(body).name] for body in fixture_bodies(bundle.meta)]
    except (ET.ParseError, KeyError):
        raise UserError("Its model_file does not say where the task's fixtures stand.") from None
    # Another order of objects would fit the states' size, and draw each in another's place.
    joints = [joint.get("name") for joint in root.iterfind("worldbody//joint")]
    if joints != [model.joint(joint).name for joint in range(model.njnt)]:
        raise UserError("Its model_file has other objects than the task. Check that it is the right task.")
    poses = [f"{body.get('pos', '0 0 0')} {body.get('quat', '1 0 0 0')}".split() for body in fixtures]
    return np.array(poses, float).reshape(-1, 7)


@functools.lru_cache(4)
def _renderer(camera: str, size: int) -> CpuRenderer:
    return CpuRenderer((camera,), size)
