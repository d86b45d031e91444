"""One camera of a scene, at any height and width: its colours, depth, segmentation, intrinsics and pose."""

import functools
import math

import mujoco
import numpy as np

from vla_rl._settings.envs import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE
from vla_rl._support.errors import UserError, check_choice, check_count
from vla_rl.sim._render.cpu import CpuRenderer, posed
from vla_rl.sim._render.view import MUJOCO_CAMERAS, View
from vla_rl.sim._scenes.bundle import Bundle

ROBOT_PARTS = ("robot0", "mount0", "gripper0")  # the prefixes of their bodies' names, in robosuite's order
_OPENCV_AXES = np.diag([1.0, -1, -1])  # MuJoCo's cameras look along -z, with y up


class Camera:
    """All images are upright."""

    def __init__(self, name: str, height: int, width: int) -> None:
        check_count("A frame's height", height, MIN_IMAGE_SIZE, MAX_IMAGE_SIZE)
        check_count("A frame's width", width, MIN_IMAGE_SIZE, MAX_IMAGE_SIZE)
        if (height - width) % 2:
            raise UserError(f"A frame's sides must be both even or both odd, not {height} and {width}.")
        self.name = name
        self.height = height
        self.width = width
        side = max(height, width)  # the renderer draws a square, whose middle is kept
        self._middle = tuple(slice((side - length) // 2, (side + length) // 2) for length in (height, width))
        self._renderer = _renderer(name, side, height)

    def colours(self, bundle: Bundle, view: View) -> np.ndarray:
        """Return uint8 [h, w, 3]."""
        return self._renderer.draw(bundle, view)[0][self._middle]

    def depth(self, bundle: Bundle, view: View) -> np.ndarray:
        """Return float32 [h, w]: metres along the camera's axis. The sky is at the far plane."""
        inverse, _ = self._renderer.nearest(bundle, view, at_centres=False)
        return 1 / np.maximum(inverse[self._middle], np.float32(1 / clipping_planes(bundle)[1]))

    def segmentation(self, bundle: Bundle, view: View) -> np.ndarray:
        """Return int32 [h, w]: 0 for the room, and otherwise one more than an index into `instances`."""
        _, shapes = self._renderer.nearest(bundle, view, at_centres=True)
        return _instance_of_shapes(bundle)[shapes[self._middle]]

    def intrinsics(self, bundle: Bundle) -> np.ndarray:
        """Return the pinhole matrix [3, 3], in pixels from the frame's top left corner."""
        fovy = bundle.model.camera(MUJOCO_CAMERAS.get(self.name, self.name)).fovy[0]
        focal = self.height / 2 / math.tan(math.radians(fovy) / 2)
        return np.array([[focal, 0, self.width / 2], [0, focal, self.height / 2], [0, 0, 1]])

    def pose(self, bundle: Bundle, view: View) -> np.ndarray:
        """Return [4, 4], from the camera's frame to the world's. The camera's x is right, y down and z forward."""
        pose = np.eye(4)
        with posed(bundle, view) as sim:
            camera = sim.data.camera(MUJOCO_CAMERAS.get(self.name, self.name))
            pose[:3, :3] = camera.xmat.reshape(3, 3) @ _OPENCV_AXES
            pose[:3, 3] = camera.xpos
        return pose


def check_camera(bundle: Bundle, name: str) -> None:
    """Refuse a camera that the scene lacks."""
    names = [bundle.model.camera(index).name for index in range(bundle.model.ncam)]
    check_choice("camera", name, dict.fromkeys([*MUJOCO_CAMERAS, *names]))


def clipping_planes(bundle: Bundle) -> tuple[float, float]:
    """Return the distances of the near and the far plane, in metres."""
    near = bundle.meta["visuals"]["near"]
    return near, near * bundle.model.vis.map.zfar / bundle.model.vis.map.znear


def instances(bundle: Bundle) -> list[str]:
    """Return what a segmentation tells apart, in LIBERO's order: objects, fixtures, and the robot's parts."""
    objects = bundle.meta["objects"]
    return [*sorted(objects, key=lambda name: objects[name]["qpos"] is None), *ROBOT_PARTS]


@functools.cache
def _instance_of_shapes(bundle: Bundle) -> np.ndarray:
    """The last entry is for the shape -1, which is none."""
    model: mujoco.MjModel = bundle.model
    numbers = {name: number for number, name in enumerate(instances(bundle), 1)}
    by_root = {spec["body"]: numbers[name] for name, spec in bundle.meta["objects"].items()}
    bodies = [model.body(shape["body"]) for shape in bundle.meta["visuals"]["shapes"]]
    found = [by_root.get(body.rootid[0]) or numbers.get(body.name.partition("_")[0], 0) for body in bodies]
    return np.array([*found, 0], np.int32)


@functools.lru_cache(16)
def _renderer(name: str, side: int, height: int) -> CpuRenderer:
    return CpuRenderer((name,), side, height)
