"""Serves one `VecTask` over a pipe. Isaac Gym's Python 3.8 runs this file alone, so it imports nothing of ours."""

from __future__ import annotations

import importlib
import io
import json
import sys
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

if TYPE_CHECKING:
    from isaacgym.gymapi import Gym, Sim
    from torch import Tensor


class VecTask(Protocol):
    """What is used of IsaacGymEnvs' class of this name."""

    gym: Gym
    sim: Sim
    dt: float
    control_freq_inv: int
    num_actions: int
    max_episode_length: int
    reset_buf: Tensor
    progress_buf: Tensor

    def zero_actions(self) -> Tensor:
        """Return zeros [B, A] on the task's device."""

    def reset_idx(self, env_idx: Tensor) -> None:
        """Reset these rows."""

    def step(self, actions: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor, dict[str, Any]]:
        """Return the observation, the reward, which rows ended, and extras."""


def send(pipe: Any, arrays: dict[str, Any]) -> None:
    """Send arrays or tensors, as an .npz file."""
    file = io.BytesIO()
    np.savez(file, **{name: values.cpu() if hasattr(values, "cpu") else values for name, values in arrays.items()})
    pipe.send_bytes(file.getvalue())


def receive(pipe: Any) -> dict[str, np.ndarray]:
    """Return the arrays that the other end sent."""
    return dict(np.load(io.BytesIO(pipe.recv_bytes()), allow_pickle=False))


def _step(task: VecTask, actions: Tensor) -> dict[str, Any]:
    obs, reward, ended, extras = task.step(actions)
    answer = {f"obs/{name}": values for name, values in obs.items()}
    answer.update({f"info/{name}": values for name, values in extras.items() if getattr(values, "ndim", 0) > 0})
    return {**answer, "reward": reward, "ended": ended}


def _reset(task: VecTask, seed: int) -> dict[str, Any]:
    """`VecTask.reset` resets nothing. Tasks do that within a step, for the rows that are flagged."""
    sys.modules["torch"].manual_seed(seed)
    task.reset_buf[:] = 1
    all_rows = task.reset_buf.nonzero().flatten()
    answer = _step(task, task.zero_actions())
    if task.progress_buf.max() > 1:  # this task set its flags anew before it read them
        task.reset_idx(all_rows)
        answer = _step(task, task.zero_actions())
    return answer


def _serve(pipe: Connection, arguments: dict[str, Any]) -> None:
    importlib.import_module("isaacgym")  # it must come before torch
    module, _, function = arguments.pop("make", "isaacgymenvs:make").partition(":")
    task: VecTask = getattr(importlib.import_module(module), function)(**arguments)
    rate = 1 / (task.dt * task.control_freq_inv)
    send(pipe, {"actions": task.num_actions, "rate": rate, "max_steps": task.max_episode_length})
    try:
        while True:
            request = receive(pipe)
            if "seed" in request:
                send(pipe, _reset(task, int(request["seed"])))
            else:
                send(pipe, _step(task, task.zero_actions().new_tensor(request["actions"])))
    except (EOFError, KeyboardInterrupt):
        task.gym.destroy_sim(task.sim)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), json.loads(sys.argv[2]))
