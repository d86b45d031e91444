"""robosuite's observation, with its keys in its order. Each value is worked out when it is first read."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from vla_rl.sim._render.camera import Camera, clipping_planes
from vla_rl.sim._render.view import View
from vla_rl.sim._scenes.bundle import Bundle
from vla_rl.sim._scenes.physics import simulator


class Sensor(NamedTuple):
    """A camera, and what it gives beside colours."""

    camera: Camera
    depth: bool
    segmentation: bool


class _Unread(NamedTuple):
    read: Callable[[], np.ndarray]


class LazyDict(dict):
    """A dict in every way, whose values are made on first use. Each is of its own moment, however late it is read."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if isinstance(value, _Unread):
            value = value.read()
            self[key] = value
        return value

    def __iter__(self) -> Iterator[str]:  # with its own, `dict(obs)` and `**obs` go through `__getitem__`
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        """As a dict's."""
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: str, *default: Any) -> Any:
        """As a dict's."""
        self.get(key)
        return super().pop(key, *default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        """As a dict's."""
        self.get(key)
        return super().setdefault(key, default)

    def popitem(self) -> tuple[str, Any]:
        """As a dict's."""
        self._read_all()
        return super().popitem()

    def items(self) -> Any:
        """As a dict's."""
        self._read_all()
        return super().items()

    def values(self) -> Any:
        """As a dict's."""
        self._read_all()
        return super().values()

    def copy(self) -> "LazyDict":
        """As a dict's. What is unread stays so."""
        return LazyDict(super().items())

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple:
        return dict, (list(self.items()),)

    def _read_all(self) -> None:
        for key in list(self):
            self.get(key)


def observation(bundle: Bundle, view: View, joints: np.ndarray, sensors: Sequence[Sensor]) -> LazyDict:
    """Return what LIBERO observes. `joints` [2, 9] has the positions and velocities of the arm and its fingers."""
    poses = cache(partial(_poses, bundle, view))
    robot: dict[str, Callable[[], np.ndarray]] = {
        "robot0_joint_pos": lambda: joints[0, :7].copy(),
        "robot0_joint_pos_cos": lambda: np.cos(joints[0, :7]),
        "robot0_joint_pos_sin": lambda: np.sin(joints[0, :7]),
        "robot0_joint_vel": lambda: joints[1, :7].copy(),
        "robot0_eef_pos": lambda: poses()["robot0_eef"][:3].copy(),
        "robot0_eef_quat": lambda: poses()["robot0_eef"][3:].copy(),
        "robot0_gripper_qpos": lambda: joints[0, 7:].copy(),
        "robot0_gripper_qvel": lambda: joints[1, 7:].copy(),
    }
    images: dict[str, Callable[[], np.ndarray]] = {}
    for camera, has_depth, has_segmentation in sensors:
        images[f"{camera.name}_image"] = partial(colours, camera, bundle, view)
        if has_depth:
            images[f"{camera.name}_depth"] = partial(_as_channel, depth_buffer, camera, bundle, view)
        if has_segmentation:
            images[f"{camera.name}_segmentation_instance"] = partial(_as_channel, _segmentation, camera, bundle, view)
    objects: dict[str, Callable[[], np.ndarray]] = {}
    for name, spec in bundle.meta["objects"].items():
        if spec["qpos"] is not None:
            for index, suffix in enumerate(("pos", "quat", "to_robot0_eef_pos", "to_robot0_eef_quat")):
                objects[f"{name}_{suffix}"] = partial(_object_value, poses, name, index)

    joined = {"robot0_proprio-state": partial(_joined, robot), "object-state": partial(_joined, objects)}
    return LazyDict({key: _Unread(read) for key, read in (robot | images | objects | joined).items()})


def colours(camera: Camera, bundle: Bundle, view: View) -> np.ndarray:
    """Return uint8 [h, w, 3] as OpenGL stores it, the bottom row first."""
    return camera.colours(bundle, view)[::-1].copy()


def depth_buffer(camera: Camera, bundle: Bundle, view: View) -> np.ndarray:
    """Return float32 [h, w] as OpenGL stores it: linear in 1/z, from 0 at the near plane to 1 at the far one."""
    near, far = clipping_planes(bundle)
    metres = camera.depth(bundle, view)[::-1].astype(np.float64)
    return ((1 - near / metres) / (1 - near / far)).clip(0, 1).astype(np.float32)


def _segmentation(camera: Camera, bundle: Bundle, view: View) -> np.ndarray:
    return camera.segmentation(bundle, view)[::-1].copy()


def _as_channel(draw: Callable[..., np.ndarray], *arguments: Any) -> np.ndarray:
    return draw(*arguments)[..., None]


def _joined(readers: dict[str, Callable[[], np.ndarray]]) -> np.ndarray:
    return np.concatenate([read() for read in readers.values()] or [np.empty(0)])


def _poses(bundle: Bundle, view: View) -> dict[str, np.ndarray]:
    """Return the position and the quaternion xyzw of the hand and of each object."""
    meta = bundle.meta
    with simulator(bundle) as sim:
        sim.pose(view.qpos, view.fixtures)
        bodies = np.hstack([sim.data.xpos, sim.data.xquat[:, [1, 2, 3, 0]]])
        hand = np.concatenate([sim.data.site_xpos[meta["grip_site"]], bodies[meta["hand_body"], 3:]])
    return {"robot0_eef": hand} | {name: bodies[spec["body"]] for name, spec in meta["objects"].items()}


def _object_value(poses: Callable[[], dict[str, np.ndarray]], name: str, index: int) -> np.ndarray:
    """Return an object's position, its quaternion, or one of those in the hand's frame."""
    pose = poses()[name]
    if index < 2:
        return np.split(pose, [3])[index].copy()
    hand = poses()["robot0_eef"]
    to_hand = Rotation.from_quat(hand[3:]).inv()
    if index == 2:
        return to_hand.apply(pose[:3] - hand[:3])
    return (to_hand * Rotation.from_quat(pose[3:])).as_quat(canonical=True).astype(np.float32)
