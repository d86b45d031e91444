"""More from LIBERO's cameras: any of a scene's, at any height and width, with depth and segmentation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from vla_rl._support.errors import UserError
from vla_rl.sim._arrays import as_names
from vla_rl.sim._render.camera import Camera, check_camera, clipping_planes, instances
from vla_rl.sim._scenes.bundle import load_bundles
from vla_rl.sim.env import LiberoEnv

__all__ = ["Cameras"]


class Cameras(VectorWrapper):
    """Adds each camera's upright frames to the observation of a `LiberoEnv`, which needs no cameras of its own.

    `size` is a side, or a height and a width. With `depth`, NAME_depth is float32 [B, h, w]: metres along the camera's
    axis. With `segmentation`, NAME_segmentation is int32 [B, h, w], in the numbers of `instances`.
    """

    def __init__(
        self,
        env: VectorEnv,
        names: str | Sequence[str] = ("agentview",),
        size: int | Sequence[int] = 256,
        depth: bool = False,
        segmentation: bool = False,
    ) -> None:
        super().__init__(env)
        libero = env.unwrapped
        if not isinstance(libero, LiberoEnv) or libero.simulator["engine"] != "cpu":
            raise UserError("Cameras wraps a LiberoEnv with engine=cpu.")
        if np.ndim(size) and len(size) != 2:  # type: ignore[arg-type]
            raise UserError(f"size is a side, or a height and a width, not {size!r}.")
        self._libero = libero
        shape = tuple(np.broadcast_to(size, 2).tolist())
        self._cameras = {name: Camera(name, *shape) for name in as_names(names)}

        bundles = load_bundles(libero.tasks)
        self._drawers = {}
        boxes = dict(env.single_observation_space.spaces)  # type: ignore[attr-defined]
        farthest = max(clipping_planes(bundle)[1] for bundle in bundles)
        most_instances = max(len(instances(bundle)) for bundle in bundles)
        for name, camera in self._cameras.items():
            for bundle in bundles:
                check_camera(bundle, name)
            self._drawers[name] = camera.colours
            boxes[name] = spaces.Box(0, 255, (*shape, 3), np.uint8)
            if depth:
                self._drawers[f"{name}_depth"] = camera.depth
                boxes[f"{name}_depth"] = spaces.Box(0, np.ceil(farthest), shape, np.float32)
            if segmentation:
                self._drawers[f"{name}_segmentation"] = camera.segmentation
                boxes[f"{name}_segmentation"] = spaces.Box(0, most_instances, shape, np.int32)
        self.single_observation_space = spaces.Dict(boxes)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        """As the wrapped environment's."""
        obs, info = self.env.reset(seed=seed, options=options)
        return obs | self._images(), info

    def step(self, actions: Any) -> tuple[dict, Any, Any, Any, dict]:
        """As the wrapped environment's."""
        obs, reward, terminated, truncated, info = self.env.step(actions)
        return obs | self._images(), reward, terminated, truncated, info

    def intrinsics(self, name: str) -> np.ndarray:
        """Return a camera's pinhole matrix in each row, [B, 3, 3]. A pixel's centre is at its index plus a half."""
        return np.array([self._camera(name).intrinsics(bundle) for bundle, _ in self._libero.views()])

    def pose(self, name: str) -> np.ndarray:
        """Return [B, 4, 4], from a camera's frame to the world's. Its x is right, y down and z forward."""
        return np.array([self._camera(name).pose(*scene) for scene in self._libero.views()])

    def instances(self, row: int = 0) -> dict[str, int]:
        """Return the number of each object, fixture and part of the robot in a row's segmentation. The room is 0."""
        bundle, _ = self._libero.views()[row]
        return {name: number for number, name in enumerate(instances(bundle), 1)}

    def _camera(self, name: str) -> Camera:
        if name not in self._cameras:
            raise UserError(f"{name} is not among this wrapper's cameras: {', '.join(self._cameras)}.")
        return self._cameras[name]

    def _images(self) -> dict[str, np.ndarray]:
        scenes = self._libero.views()
        return {key: np.array([draw(*scene) for scene in scenes]) for key, draw in self._drawers.items()}
