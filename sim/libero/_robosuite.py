"""The parts of robosuite's `sim` and `robots` that scripts reach for.

Bodies, joints, sites and cameras have LIBERO's ids. Geoms do not, so nothing about them is offered.
"""

from types import SimpleNamespace
from typing import Any, NamedTuple

import mujoco
import numpy as np

from vla_rl._support.errors import check_choice
from vla_rl.sim._render.camera import Camera, check_camera, clipping_planes
from vla_rl.sim.libero._observation import colours, depth_buffer
from vla_rl.sim.libero._refusals import Sealed, not_offered
from vla_rl.sim.libero._world import World

_MODEL_FIELDS = ("nq", "nv", "nbody", "njnt", "nsite", "ncam", "body_pos", "body_quat", "body_parentid", "jnt_qposadr")
_CAMERA_FIELDS = ("cam_fovy", "cam_pos", "cam_quat")
_POSE_FIELDS = {  # robosuite's names, and MuJoCo's
    "body_xpos": "xpos",
    "body_xquat": "xquat",
    "body_xmat": "xmat",
    **{name: name for name in ("xpos", "xquat", "xmat", "site_xpos", "site_xmat", "cam_xpos", "cam_xmat")},
}
_KINDS = {"body": "nbody", "joint": "njnt", "site": "nsite", "camera": "ncam"}


class State(NamedTuple):
    """robosuite's `MjSimState`."""

    time: float
    qpos: np.ndarray
    qvel: np.ndarray

    def flatten(self) -> np.ndarray:
        """Return the three, end to end."""
        return np.concatenate([[self.time], self.qpos, self.qvel])


class Model(Sealed):
    """It can only be read."""

    _called = "env.sim.model"

    def __init__(self, world: World) -> None:
        self._world = world

    def __getattr__(self, name: str) -> Any:
        kind, _, member = name.partition("_")
        if name in (*_MODEL_FIELDS, *_CAMERA_FIELDS):
            return _read_only(getattr(self._world.sim.model, name))
        if kind in _KINDS and member == "names":
            return self._names(kind)
        if kind in _KINDS and member == "name2id":
            return lambda part: self._id(kind, part)
        if kind in _KINDS and member == "id2name":
            return self._names(kind).__getitem__
        return super().__getattr__(name)

    @property
    def stat(self) -> SimpleNamespace:
        """The `extent` of the whole scene, by which depth is scaled."""
        return SimpleNamespace(extent=clipping_planes(self._world.bundle)[0] / self.vis.map.znear)

    @property
    def vis(self) -> SimpleNamespace:
        """The clipping planes, under `map`."""
        planes = self._world.sim.model.vis.map
        return SimpleNamespace(map=SimpleNamespace(znear=planes.znear, zfar=planes.zfar))

    def get_joint_qpos_addr(self, name: str) -> int | tuple[int, int]:
        """Return a joint's index in qpos, or its range if it is free."""
        joint = self._world.sim.model.joint(self._id("joint", name))
        first = int(joint.qposadr[0])
        return (first, first + 7) if joint.type[0] == mujoco.mjtJoint.mjJNT_FREE else first

    def _names(self, kind: str) -> tuple[str, ...]:
        model = self._world.sim.model
        return tuple(getattr(model, kind)(index).name for index in range(getattr(model, _KINDS[kind])))

    def _id(self, kind: str, name: str) -> int:
        try:
            return getattr(self._world.sim.model, kind)(name).id
        except KeyError:
            check_choice(kind, name, self._names(kind))
            raise


class Data(Sealed):
    """`qpos` and `qvel` are the live state, and may be written to."""

    _called = "env.sim.data"

    def __init__(self, world: World) -> None:
        self._data = world.sim.data

    def __getattr__(self, name: str) -> Any:
        if name in ("qpos", "qvel", "time"):
            return getattr(self._data, name)
        if name in _POSE_FIELDS:
            return _read_only(getattr(self._data, _POSE_FIELDS[name]))
        verb, _, rest = name.partition("_")
        kind, _, field = rest.partition("_")
        is_pose = kind != "joint" and field in ("xpos", "xmat", "xquat")
        if verb == "get" and kind in _KINDS and (is_pose or rest in ("joint_qpos", "joint_qvel")):
            return lambda part: _shaped(getattr(getattr(self._data, kind)(part), field))
        if name in ("set_joint_qpos", "set_joint_qvel"):
            return lambda joint, value: np.copyto(getattr(self._data.joint(joint), field), value)
        return super().__getattr__(name)


class Sim(Sealed):
    """robosuite's `MjSim`."""

    _called = "env.sim"

    def __init__(self, world: World) -> None:
        self._world = world

    @property
    def model(self) -> Model:
        """The scene's names and fixed numbers."""
        return Model(self._world)

    @property
    def data(self) -> Data:
        """The state, and the poses that were computed last."""
        return Data(self._world)

    def get_state(self) -> State:
        """Return a copy of the state."""
        data = self._world.sim.data
        return State(data.time, data.qpos.copy(), data.qvel.copy())

    def set_state(self, value: State) -> None:
        """Load what `get_state` returned."""
        self._world.set_state(value.flatten())

    def set_state_from_flattened(self, value: np.ndarray) -> None:
        """Load a flat state."""
        self._world.set_state(value)

    def forward(self) -> None:
        """Compute poses and contacts from the state."""
        self._world.forward()

    def render(self, width: int, height: int, *, camera_name: str, depth: bool = False, **others: Any) -> Any:
        """Return a camera's frame of the present state, upside down, and with `depth` its depth buffer too."""
        for name in others:
            raise not_offered(f"env.sim.render({name}=)")
        camera = Camera(camera_name, height, width)
        scene = (self._world.bundle, self._world.view())
        check_camera(self._world.bundle, camera_name)
        return (colours(camera, *scene), depth_buffer(camera, *scene)) if depth else colours(camera, *scene)


class Controller(Sealed):
    """The arm's OSC_POSE controller."""

    _called = "env.robots[0].controller"

    def __init__(self, world: World) -> None:
        self._world = world

    @property
    def ee_ori_mat(self) -> np.ndarray:
        """The hand's rotation, [3, 3]."""
        return self._world.controller_rotation

    @property
    def use_delta(self) -> bool:
        """Actions are changes of pose, and that cannot be turned off."""
        return True

    @use_delta.setter
    def use_delta(self, value: bool) -> None:
        if not value:
            raise not_offered("Absolute control (use_delta=False)")


class Robot(Sealed):
    """The Panda."""

    _called = "env.robots[0]"

    def __init__(self, world: World) -> None:
        self._controller = Controller(world)

    @property
    def controller(self) -> Controller:
        """Its controller."""
        return self._controller


def _read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def _shaped(value: np.ndarray) -> Any:
    """A rotation is [3, 3], and a hinge's or a slide's value is one number."""
    if len(value) == 9:
        return value.reshape(3, 3).copy()
    return value[0] if len(value) == 1 else value.copy()
