"""Whatever is registered with gymnasium. A task such as `my_package:Reach-v0` imports its package first."""

import importlib
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from vla_rl._support.errors import UserError


def make(task: str, rows: int, views: list[str], size: int, settings: dict[str, Any]) -> VectorEnv:
    """Return the vector environment for `task`. `settings` go to `gymnasium.make_vec`."""
    module, _, name = task.rpartition(":")
    try:
        if module:
            importlib.import_module(module)
        env = gymnasium.make_vec(name, rows, **settings)
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise UserError(f"gymnasium cannot make {task}: {str(error).splitlines()[0]} Check env.tasks.") from None
    env.metadata = {"max_steps": gymnasium.spec(name).max_episode_steps} | env.metadata
    return env
