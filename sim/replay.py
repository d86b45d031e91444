"""Frames and arm states, from the simulator's states that a demonstration holds.

It serves the package's own readers of data, and is no part of the stable API.
"""

import threading
import xml.etree.ElementTree as ET
from collections.abc import Sequence

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.sim._arrays import arm_state
from vla_rl.sim._render.camera import Camera, check_camera
from vla_rl.sim._render.view import Appearance, View, lit_lamps
from vla_rl.sim._scenes.bundle import Bundle, load_bundles
from vla_rl.sim._scenes.physics import fixture_bodies, simulator
from vla_rl.sim.tasks import Task

_building = threading.Lock()  # a scene is built once, with a progress bar


class RecordedScene:
    """A task, with its fixtures where they stood in a recording.

    `fixtures` is the recording's MuJoCo XML, or their poses end to end. `states` is [T, 1 + nq + nv]: time, qpos and
    qvel. With poses, both may be padded, as `padded_sizes` says.
    """

    def __init__(self, task: Task, fixtures: str | np.ndarray, states: np.ndarray) -> None:
        with _building:
            (self._bundle,) = load_bundles([task])
        model = self._bundle.model
        size = 1 + model.nq + model.nv
        fits = states.shape[1:] == (size,) if isinstance(fixtures, str) else states.shape[1] >= size
        if not fits or not np.isfinite(states).all():
            raise UserError(f"The task's scene needs states of {size} finite numbers. Check that it is the right task.")
        if isinstance(fixtures, str):
            self._fixtures = _recorded_fixtures(self._bundle, fixtures)
        else:
            self._fixtures = fixtures[: 7 * len(fixture_bodies(self._bundle.meta))].reshape(-1, 7)

    def check_camera(self, camera: str) -> None:
        """Refuse a camera that the scene lacks."""
        check_camera(self._bundle, camera)

    def draw(self, state: np.ndarray, camera: str, size: int) -> np.ndarray:
        """Return what `camera` sees in one state: uint8 [size, size, 3], upright."""
        qpos = self._qpos(state)
        view = View(qpos, self._fixtures, lit_lamps(self._bundle.meta, qpos), Appearance())
        return Camera(camera, size, size).colours(self._bundle, view)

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


def padded_sizes(tasks: Sequence[Task]) -> tuple[int, int]:
    """Return how many numbers hold the state of any of these tasks, and how many its fixtures' poses."""
    bundles = load_bundles(tasks)
    fixtures = max(len(fixture_bodies(bundle.meta)) for bundle in bundles)
    return max(1 + bundle.model.nq + bundle.model.nv for bundle in bundles), 7 * max(fixtures, 1)
