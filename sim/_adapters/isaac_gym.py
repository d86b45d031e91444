"""Isaac Gym's `VecTask`. It needs Python 3.8 or older, so it runs in a process of its own: see `vec_task.py`."""

import json
import shutil
import subprocess
from multiprocessing import Pipe
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from vla_rl._support.errors import UserError
from vla_rl._support.ranks import local_rank
from vla_rl.sim._adapters import vec_task

_RUN = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"  # its neighbours stay off the path


def make(task: str, rows: int, views: list[str], size: int, settings: dict[str, Any]) -> VectorEnv:
    """Return the vector environment for `task`. `settings` name the `python`, and go to `isaacgymenvs.make`."""
    settings = dict(settings)
    python = shutil.which(str(settings.pop("python", "")))
    if not python:
        raise UserError(
            "Isaac Gym needs a Python of its own. Name it, as in env.settings.python=/opt/isaac/bin/python."
        )
    device = f"cuda:{local_rank()}"
    defaults = {
        "seed": 0,
        "task": task,
        "num_envs": rows,
        "sim_device": device,
        "rl_device": device,
        "headless": True,
        "force_render": False,
    }
    return _Remote(python, defaults | settings)


class _Remote(VectorEnv):
    """A `VecTask` in its own process."""

    def __init__(self, python: str, arguments: dict[str, Any]) -> None:
        self._pipe, child_end = Pipe()
        command = [python, "-c", _RUN, vec_task.__file__, str(child_end.fileno()), json.dumps(arguments)]
        self._process = subprocess.Popen(command, pass_fds=[child_end.fileno()], stdin=subprocess.DEVNULL)
        child_end.close()
        facts = self._ask()
        self.num_envs = arguments["num_envs"]
        self.single_action_space = spaces.Box(-1, 1, (int(facts["actions"]),))
        # A task resets a row in the step after its end. Those that do so at once lose only their last observation.
        self.metadata = {
            "autoreset_mode": AutoresetMode.NEXT_STEP,
            "render_fps": float(facts["rate"]),
            "max_steps": int(facts["max_steps"]),
        }

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        """Reset all rows from one seed."""
        return _section(self._ask(seed=seed), "obs/"), {}

    def step(self, actions: np.ndarray) -> tuple:
        """Run actions [B, A], and return gymnasium's five results."""
        answer = self._ask(actions=actions)
        ended = answer["ended"] != 0
        timed_out = answer["info/time_outs"] != 0
        info = _section(answer, "info/")
        return _section(answer, "obs/"), answer["reward"], ended & ~timed_out, ended & timed_out, info

    def close_extras(self, **kwargs: Any) -> None:
        """Let the process free the simulation, or else kill it."""
        self._pipe.close()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def _ask(self, **request: Any) -> dict[str, np.ndarray]:
        """Send a request, unless it is empty, and return the process's next answer."""
        try:
            if request:
                vec_task.send(self._pipe, request)
            return vec_task.receive(self._pipe)
        except (EOFError, OSError):
            raise UserError(
                "Isaac Gym's process ended; its own message is above. Check env.tasks and env.settings."
            ) from None


def _section(arrays: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): values for name, values in arrays.items() if name.startswith(prefix)}
