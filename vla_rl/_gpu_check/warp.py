"""The MuJoCo Warp engine against the CPU engine."""

import importlib.util
from contextlib import closing

import numpy as np
import torch

from vla_rl._gpu_check import hardware
from vla_rl._gpu_check.plan import Outcome, Unavailable
from vla_rl._support.errors import UserError
from vla_rl.types import on_host

_TASK = "libero_object/0"
_ROWS = {"cpu": 4, "warp": 256}
_CHUNK = 8
_STATE_LIMIT = 1e-3  # metres and radians
_PIXEL_LIMIT = 6.0  # the mean difference, of 255


def check_warp(device: torch.device) -> Outcome:
    """Play one chunk in both engines from the same starts, compare states and frames, and time further chunks."""
    if importlib.util.find_spec("mujoco_warp") is None:
        raise Unavailable("MuJoCo Warp is not installed. Run scripts/setup-warp.")
    if device.type != "cuda":
        raise Unavailable("Without a GPU, Warp compiles for minutes. scripts/test-warp checks it there.")
    return _compare_engines(device)


def _compare_engines(device: torch.device) -> Outcome:
    try:
        expected, cpu_speed = _play("cpu", device)
    except UserError as error:
        raise Unavailable(f"{_TASK} cannot be built without the network. Run it once first. {error}") from None
    found, warp_speed = _play("warp", device)

    state_error = float(np.abs(found["state"] - expected["state"]).max())
    pixel_error = float(np.abs(found["agentview"] - expected["agentview"]).mean())
    detail = (
        f"states differ by {state_error:.1g} and pixels by {pixel_error:.1f}; "
        f"{warp_speed.per_second:.0f} steps/s, and the CPU engine {cpu_speed.per_second:.0f}"
    )
    figures = {
        "state_error": state_error,
        "pixel_error": pixel_error,
        "rows": _ROWS,
        "warp_steps_per_second": warp_speed.per_second,
        "cpu_steps_per_second": cpu_speed.per_second,
    }
    return Outcome(state_error < _STATE_LIMIT and pixel_error < _PIXEL_LIMIT, detail, figures)


def _play(engine: str, device: torch.device) -> tuple[dict[str, np.ndarray], hardware.Speed]:
    """The observation after one chunk, of as many rows as the CPU engine has, and the speed in steps."""
    from vla_rl.sim.env import LiberoEnv

    starts = np.arange(_ROWS[engine]) % _ROWS["cpu"]
    actions = np.random.default_rng(0).uniform(-0.5, 0.5, (_ROWS["cpu"], _CHUNK, 7))[starts]
    with closing(LiberoEnv(len(starts), [_TASK], ("agentview",), image_size=64, engine=engine)) as env:
        env.reset(options={"placement": starts})
        obs = {name: on_host(values[: _ROWS["cpu"]]).astype(float) for name, values in env.step(actions)[0].items()}
        return obs, hardware.measure(lambda: env.step(actions), len(starts) * _CHUNK, device)
