"""robosuite's own tasks. Each row has a process: robosuite draws from NumPy's global seed, and shares textures."""

import os
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from vla_rl._support.errors import UserError, check_choice, require
from vla_rl.sim._arrays import arm_state
from vla_rl.sim._official.libero import prepare_robosuite
from vla_rl.sim._worker import Worker


def make(task: str, rows: int, views: list[str], size: int, settings: dict[str, Any]) -> VectorEnv:
    """Return the vector environment for `task`. `settings` go to `robosuite.make`."""
    require("robosuite", "libero")
    with closing(Worker(f"{__name__}:_Task", task, views, size, settings)) as worker:
        row = partial(_row, os.getpid(), worker.call("outline"), task, views, size, settings)
    return AsyncVectorEnv([row] * rows, context="spawn", shared_memory=False)


def _row(parent: int, outline: gymnasium.Env, *arguments: Any) -> gymnasium.Env:
    """Return one row's environment.

    gymnasium makes one in our own process too, for its spaces. That one is only an outline, since robosuite would
    change our OpenGL and CUDA set-up.
    """
    return outline if os.getpid() == parent else _Task(*arguments)


class _Task(gymnasium.Env):
    """Observations are robosuite's, with upright frames, and `arm`: the eight numbers of LIBERO's state."""

    def __init__(self, task: str, views: list[str], size: int, settings: dict[str, Any]) -> None:
        prepare_robosuite(opengl=bool(views))
        import robosuite

        check_choice("robosuite task", task, robosuite.ALL_ENVIRONMENTS)
        arguments = {
            "robots": "Panda",
            "controller": "OSC_POSE",
            "reward_shaping": True,
            "ignore_done": True,
            "use_camera_obs": bool(views),
            "has_offscreen_renderer": bool(views),
            "camera_names": [view.removesuffix("_image") for view in views] or "agentview",
            "camera_heights": size,
            "camera_widths": size,
            **settings,
        }
        try:
            controller = robosuite.load_controller_config(default_controller=arguments.pop("controller"))
            self._env = robosuite.make(task, controller_configs=controller, **arguments)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"robosuite cannot make {task} ({error}). Check env.settings and env.views.") from None
        self.metadata = {"render_fps": self._env.control_freq, "max_steps": self._env.horizon}
        low, high = self._env.action_spec
        self.action_space = spaces.Box(low.astype(np.float32), high.astype(np.float32))
        example = _observation(self._env._get_observations())
        self.observation_space = spaces.Dict({name: _space(name, value) for name, value in example.items()})

    def outline(self) -> gymnasium.Env:
        """Return an environment that has only the metadata and the spaces of this one."""
        env: gymnasium.Env = gymnasium.Env()
        env.metadata = self.metadata
        env.action_space = self.action_space
        env.observation_space = self.observation_space
        return env

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        """Start an episode. `seed` sets NumPy's global generator."""
        if seed is not None:
            np.random.seed(seed)
        return _observation(self._env.reset()), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        """Run one action. An episode never ends by itself."""
        obs, reward, _, _ = self._env.step(action)
        return _observation(obs), reward, False, False, {"success": bool(self._env._check_success())}

    def close(self) -> None:
        """Free the simulation."""
        self._env.close()


def _space(name: str, example: np.ndarray) -> spaces.Box:
    if name.endswith("_image"):
        return spaces.Box(0, 255, example.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, example.shape, np.float64)


def _observation(obs: dict[str, Any]) -> dict[str, np.ndarray]:
    arm = arm_state(obs["robot0_eef_pos"], np.roll(obs["robot0_eef_quat"], 1), obs["robot0_gripper_qpos"])
    upright = {name: value[::-1] if name.endswith("_image") else np.atleast_1d(value) for name, value in obs.items()}
    return upright | {"arm": arm}
