"""robomimic's layout, which MimicGen and RoboCasa share. Images are upright, and row t is from before action t."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from vla_rl.data._hdf5.group import GroupEpisode, Header, is_video, json_in, read_header
from vla_rl.data._names import clean
from vla_rl.data._outcomes import is_binary
from vla_rl.data._recording import Conventions
from vla_rl.types import LIBERO_ACTIONS, ActionSpec

_HAND = ("eef_pos", "eef_quat", "gripper_qpos")
_ARMS = ("robot0", "robot1")
_MOST_DELTA = 1.001


class RobomimicFile:
    """What a file says of all its demonstrations. It may only be used while the file is open."""

    def __init__(self, data: h5py.Group, header: Header) -> None:
        self._data = data
        settings = json_in(header, "env_args").get("env_kwargs") or {}
        rate = settings.get("control_freq")
        self.rate_hz = float(rate) if isinstance(rate, int | float) and rate > 0 else None
        self.action_spec = _action_spec(settings.get("controller_configs"), self.rate_hz)
        self._is_shaped = bool(settings.get("reward_shaping"))

    def outcome(self, demo: h5py.Group) -> bool | None:
        """Converters fill in rewards of 0, so those mean failure only in a file that has a success."""
        rewards = _rewards(demo)
        if self._is_shaped or not is_binary(rewards):
            return None
        if rewards.any():
            return True
        return False if self._has_a_success else None

    @cached_property
    def _has_a_success(self) -> bool:
        for demo in self._data.values():
            with suppress(OSError):
                rewards = _rewards(demo)
                if is_binary(rewards) and rewards.any():
                    return True
        return False


class RobomimicDemo(GroupEpisode):
    """Its state is each hand's position, quaternion and fingers."""

    def __init__(self, name: str, path: Path, file: RobomimicFile, demo: h5py.Group) -> None:
        images = {key: f"obs/{key}" for key, item in demo.get("obs", {}).items() if is_video(item)}
        super().__init__(name, path, demo, "actions", images)
        self._state = [f"obs/{arm}_{part}" for arm in _ARMS for part in _HAND if f"obs/{arm}_eef_pos" in demo]
        self.instruction = clean(json_in(read_header(demo, ["ep_meta"]), "ep_meta").get("lang"))
        self.success = file.outcome(demo)
        self.fps = file.rate_hz
        if file.action_spec and _are_deltas(demo["actions"][:], file.action_spec):
            self.conventions = Conventions(file.action_spec)

    def _column(self, name: str) -> np.ndarray | None:
        if name == "state":
            return self._joined(self._state)
        if name == "gripper":
            actions = self._joined(["actions"])
            return actions[:, -1] if actions is not None and actions.shape[1:] == (7,) else None
        return self._joined(["actions" if name == "action" else name])

    def _why_no_camera(self, camera: str) -> str:
        if self.cameras:
            return super()._why_no_camera(camera)
        return f"{self.name} has no images. robomimic's dataset_states_to_obs.py draws them."


def _rewards(demo: object) -> np.ndarray | None:
    rewards = demo.get("rewards") if isinstance(demo, h5py.Group) else None
    return rewards[()] if isinstance(rewards, h5py.Dataset) else None


def _action_spec(controller: Any, rate_hz: float | None) -> ActionSpec | None:
    """Return what actions mean under robosuite's pose controller, if it takes deltas in the world's frame."""
    if isinstance(controller, dict) and "body_parts" in controller:  # from robosuite 1.5 on
        controller = controller["body_parts"].get("right")
    if not rate_hz or not isinstance(controller, dict) or controller.get("type") != "OSC_POSE":
        return None
    usual = {"control_delta": True, "input_type": "delta", "input_ref_frame": "world", "input_max": 1}
    scale: Any = controller.get("output_max")
    if any(controller.get(key, value) != value for key, value in usual.items()) or np.shape(scale) != (6,):
        return None
    return replace(LIBERO_ACTIONS, rate_hz=rate_hz, scale=tuple(map(float, scale)))


def _are_deltas(actions: np.ndarray, spec: ActionSpec) -> bool:
    """Copies with absolute poses keep the original's settings. Their angles, of about pi, give them away."""
    return actions.shape[1:] == (spec.size,) and not (np.abs(actions[:, :-1]) > _MOST_DELTA).any()
