"""Isaac Lab, from its own Python. Its tasks are batched already, and reset a row within the step that ends it."""

import importlib
from contextlib import ExitStack
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv

from vla_rl._support.errors import UserError, check_choice
from vla_rl._support.ranks import local_rank

_app: Any = None  # a process can start only one, and closing it ends the process


def make(task: str, rows: int, views: list[str], size: int, settings: dict[str, Any]) -> VectorEnv:
    """Return the vector environment for `task`. `settings` change the task's config, by dotted names."""
    global _app
    try:
        launcher = importlib.import_module("isaaclab.app")
    except ImportError:
        raise UserError("Isaac Lab is not installed here. Install vla-rl into Isaac Lab's own Python.") from None
    device = f"cuda:{local_rank()}"
    launches_from_config = hasattr(launcher, "launch_simulation")  # since 3.0
    if _app is None and not launches_from_config:
        _app = launcher.AppLauncher(headless=True, enable_cameras=bool(views), device=device).app
    from isaaclab_tasks.utils import parse_env_cfg  # it registers the tasks, and before 3.0 needs the app

    module, _, name = task.rpartition(":")
    if module:
        __import__(module)
    check_choice("Isaac Lab task", name, gymnasium.registry)
    config = parse_env_cfg(name, device=device, num_envs=rows)
    if hasattr(config, "compute_final_obs"):
        config.compute_final_obs = True
    for key, value in settings.items():
        *parents, last = key.split(".")
        section = config
        for parent in parents:
            section = getattr(section, parent, None)
        if not hasattr(section, last):
            raise UserError(f"The config of {name} has no {key}. Check env.settings.")
        setattr(section, last, value)
    if _app is None:
        _app = ExitStack()
        _app.enter_context(launcher.launch_simulation(config, {"device": device}))
    return _Batch(gymnasium.make(name, cfg=config).unwrapped)


class _Batch(VectorEnv):
    """An Isaac Lab environment, with the metadata and the success flag that `GymEnv` reads."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.num_envs = env.num_envs
        self.single_action_space = env.single_action_space
        self.metadata = {
            "autoreset_mode": AutoresetMode.SAME_STEP,
            "render_fps": 1 / env.step_dt,
            "max_steps": int(env.max_episode_length),
        }

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        """Reset all rows from one seed."""
        return self._env.reset(seed=seed)

    def step(self, actions: Any) -> tuple:
        """Run actions [B, A], and return gymnasium's five results."""
        obs, reward, terminated, truncated, extras = self._env.step(actions)
        terms = getattr(self._env, "termination_manager", None)
        if terms and "success" in terms.active_terms:  # some releases keep a term's value until the next episode ends
            extras = extras | {"success": terms.get_term("success") & terminated}
        return obs, reward, terminated, truncated, extras

    def close_extras(self, **kwargs: Any) -> None:
        """Close the environment. The app lives on."""
        self._env.close()
