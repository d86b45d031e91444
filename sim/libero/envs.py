"""LIBERO's environments."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.sim._arrays import as_names, checked_chunks
from vla_rl.sim._render.camera import ROBOT_PARTS, Camera, check_camera, instances
from vla_rl.sim._scenes import bddl
from vla_rl.sim._scenes.bundle import load_bundles
from vla_rl.sim.libero._observation import Sensor, observation
from vla_rl.sim.libero._paths import get_libero_path
from vla_rl.sim.libero._refusals import Partial, not_offered
from vla_rl.sim.libero._robosuite import Robot, Sim
from vla_rl.sim.libero._vector import DummyVectorEnv, SubprocVectorEnv
from vla_rl.sim.libero._world import World
from vla_rl.sim.tasks import Task, resolve_tasks

__all__ = ["ControlEnv", "DummyVectorEnv", "OffScreenRenderEnv", "SegmentationRenderEnv", "SubprocVectorEnv"]

_ACTION_SIZE = 7
# LIBERO's other arguments, each with the one value that is offered.
_FIXED = {
    "robots": ["Panda"],
    "controller": "OSC_POSE",
    "gripper_types": "default",
    "initialization_noise": None,
    "control_freq": 20,
    "hard_reset": True,
    "has_renderer": False,
    "render_collision_mesh": False,
    "render_visual_mesh": True,
    "renderer": "mujoco",
    "renderer_config": None,
    "use_object_obs": True,
    "reward_scale": 1.0,
}
_WITHOUT_EFFECT = ("has_offscreen_renderer", "render_camera", "render_gpu_device_id", "reward_shaping")


class ControlEnv(Partial):
    """One task, with LIBERO's calls, observation keys and frames. Frames are drawn only if they are read.

    As in LIBERO, `seed` seeds NumPy's global generator, from which `reset` draws.
    """

    _called = "env"
    action_dim = _ACTION_SIZE

    def __init__(
        self,
        bddl_file_name: str | os.PathLike,
        *,
        camera_names: str | Sequence[str] = ("agentview", "robot0_eye_in_hand"),
        camera_heights: int | Sequence[int] = 128,
        camera_widths: int | Sequence[int] = 128,
        camera_depths: bool | Sequence[bool] = False,
        camera_segmentations: str | Sequence[str | None] | None = None,
        use_camera_obs: bool = True,
        horizon: int = 1000,
        ignore_done: bool = False,
        **others: Any,
    ) -> None:
        for name, value in others.items():
            if name not in _WITHOUT_EFFECT and (name not in _FIXED or value != _FIXED[name]):
                raise not_offered(f"{name}={value!r}")
        names = as_names(camera_names) if use_camera_obs else ()
        self._sensors = _sensors(names, camera_heights, camera_widths, camera_depths, camera_segmentations)

        path = Path(bddl_file_name).expanduser().resolve()
        (bundle,) = load_bundles([_task_at(path)])
        for sensor in self._sensors:
            check_camera(bundle, sensor.camera.name)
        header = bddl.header_of(path)
        self.problem_name = header.problem
        self.domain_name = "robosuite"
        self.language_instruction = header.language
        self.obj_of_interest = header.objects_of_interest
        self.obj_body_id = {name: spec["body"] for name, spec in bundle.meta["objects"].items()}
        self.horizon = horizon
        self.ignore_done = ignore_done
        self.timestep = 0
        self._open_world: World | None = World(bundle)

    @property
    def env(self) -> "ControlEnv":
        """LIBERO wraps a robosuite environment. Here one object is both."""
        return self

    @property
    def sim(self) -> Sim:
        """The simulator's state, names and poses."""
        return Sim(self._world)

    @property
    def robots(self) -> list[Robot]:
        """The one arm."""
        return [Robot(self._world)]

    @property
    def action_spec(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest action."""
        return -np.ones(_ACTION_SIZE), np.ones(_ACTION_SIZE)

    def seed(self, seed: int | None) -> None:
        """Seed NumPy's global generator."""
        np.random.seed(seed)

    def reset(self) -> dict[str, np.ndarray]:
        """Draw a new scene, and return its observation. Objects start in mid-air, and fall in the first steps."""
        self._world.reset()
        self.timestep = 0
        return self._get_observations()

    def step(self, action: Any) -> tuple[dict[str, np.ndarray], float, bool, dict]:
        """Run one action, and return the observation, the reward, whether the goal holds, and an empty info."""
        if self.timestep >= self.horizon and not self.ignore_done:
            raise UserError(f"The episode has reached its horizon of {self.horizon} steps. Call reset().")
        if np.shape(action) != (_ACTION_SIZE,):
            raise UserError(f"An action is {_ACTION_SIZE} numbers, not shape {list(np.shape(action))}.")
        success = bool(self._world.step(checked_chunks([action], 1, _ACTION_SIZE)[0, 0]))
        self.timestep += 1
        return self._get_observations(), float(success), success, {}

    def set_init_state(self, init_state: Any) -> dict[str, np.ndarray]:
        """Load a flat state, and return its observation."""
        self._world.set_state(init_state)
        self._world.forward()
        self._post_process()
        return self._get_observations(force_update=True)

    regenerate_obs_from_state = set_init_state

    def set_state(self, mujoco_state: Any) -> None:
        """Load a flat state, and compute nothing."""
        self._world.set_state(mujoco_state)

    def get_sim_state(self) -> np.ndarray:
        """Return the time, qpos and qvel."""
        return self._world.state()

    def check_success(self) -> bool:
        """Return whether the goal holds."""
        return self._world.goal_holds()

    _check_success = check_success

    def close(self) -> None:
        """Let go of the simulator."""
        if self._open_world:
            self._open_world.release()
            self._open_world = None

    # Scripts call these three of LIBERO's private methods.
    def _get_observations(self, force_update: bool = False) -> dict[str, np.ndarray]:
        world = self._world
        if force_update:
            world.read_sensors()
        return observation(world.bundle, world.sensed_view, world.sensed_joints, self._sensors)

    def _update_observables(self, force: bool = False) -> None:
        if not force:
            raise not_offered("_update_observables without force=True")
        self._world.read_sensors()

    def _post_process(self) -> None:
        self._world.light_lamps()

    @property
    def _world(self) -> World:
        if self._open_world is None:
            raise UserError("The environment is closed. Make a new one.")
        return self._open_world


class OffScreenRenderEnv(ControlEnv):
    """The environment that evaluation scripts make."""


class SegmentationRenderEnv(OffScreenRenderEnv):
    """It also gives each camera's segmentation by instance. `instance_to_id` has the numbers in it."""

    def __init__(self, bddl_file_name: str | os.PathLike, **settings: Any) -> None:
        super().__init__(bddl_file_name, **{"camera_segmentations": "instance", **settings})
        names = instances(self._world.bundle)[: -len(ROBOT_PARTS)]
        self.instance_to_id = {name: number for number, name in enumerate(names, 1)}

    def get_segmentation_of_interest(self, segmentation_image: np.ndarray) -> np.ndarray:
        """Return 1 on the task's objects of interest, -1 on the room, and 0 on all else."""
        wanted = [self.instance_to_id[name] for name in self.obj_of_interest]
        return np.where(segmentation_image == 0, -1, np.isin(segmentation_image, wanted)).astype(np.int32)


def _task_at(path: Path) -> Task:
    """One of LIBERO's own files shares its cached scene with the task's name."""
    is_official = path.parent.parent == Path(get_libero_path("bddl_files")).resolve() and path.is_file()
    if is_official:
        official = [task for task in resolve_tasks(path.parent.name) if task.stem == path.stem]
        if official:
            return official[0]
    if path.suffix.lower() != ".bddl":
        raise UserError(f"bddl_file_name must be a .bddl file, not {path}.")
    return resolve_tasks(path)[0]


def _sensors(names: Sequence[str], heights: Any, widths: Any, depths: Any, segmentations: Any) -> list[Sensor]:
    def for_each(key: str, value: Any) -> list:
        values = list(value) if isinstance(value, list | tuple) else [value] * len(names)
        if names and len(values) != len(names):
            raise UserError(f"{key} needs one value, or one for each of the {len(names)} cameras.")
        return values

    columns = zip(
        names,
        for_each("camera_heights", heights),
        for_each("camera_widths", widths),
        for_each("camera_depths", depths),
        for_each("camera_segmentations", segmentations),
        strict=False,
    )
    sensors = []
    for name, height, width, depth, segmentation in columns:
        if segmentation not in (None, "instance"):
            raise not_offered(f"camera_segmentations={segmentation!r}")
        sensors.append(Sensor(Camera(name, height, width), bool(depth), segmentation is not None))
    return sensors
