"""Any environment, with its optional members and the optional keys of its infos filled in."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from vla_rl._adapters.members import class_name, require_members
from vla_rl._support.errors import UserError
from vla_rl._support.framing import Framing
from vla_rl._support.pixels import all_framed, is_unchanged
from vla_rl.types import ActionSpec, on_host

_REQUIRED = {
    "num_envs": "its number of rows",
    "action_spec": "an ActionSpec that says what its actions mean. Wrap a gymnasium environment in GymEnv",
    "reset(seed=, options=)": "which returns an observation and an info",
    "step(actions)": "which runs a chunk in each row",
}
_REQUIRED_INFO = ("success", "steps", "task", "instruction")


class EnvAdapter:
    """Steps an environment through any gymnasium wrappers, and reads its members from beneath them."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._inner = inner = getattr(env, "unwrapped", env)
        require_members(inner, "Env", _REQUIRED)
        self.num_envs: int = inner.num_envs
        self.action_spec: ActionSpec = inner.action_spec
        self._spaces = getattr(getattr(env, "single_observation_space", None), "spaces", {})
        self.cameras = tuple(name for name in self._spaces if name != "state")
        self.cameras = tuple(getattr(inner, "cameras", self.cameras))
        self.tasks: Sequence[Any] = getattr(inner, "tasks", ())
        self.resets_rows_alone: bool = getattr(inner, "resets_rows_alone", True)
        self.knows_truth: bool = getattr(inner, "knows_truth", False)
        self.restores_states: bool = getattr(inner, "restores_states", False)
        self.overlap: bool = getattr(inner, "overlap", False)
        self.guards_actions: bool = getattr(inner, "guards_actions", False)  # an arm holds still on NaN, and goes on
        self._frames_itself: bool = getattr(inner, "frames_itself", False)  # an arm applies its policy's framing
        self.seconds = 0.0  # spent in `reset` and `step` so far

        self.task_names = [task.name for task in self.tasks]
        self.start_counts: list[int] = [getattr(task, "start_count", 0) for task in self.tasks]
        self.has_official_starts = [count > 0 for count in self.start_counts]
        self.step_limits: list[int | None] = getattr(inner, "step_limits", [None] * len(self.tasks))
        self.scene: dict[str, Any] = getattr(inner, "scene", {"tasks": self.task_names, "shift": None, "perturb": []})
        plain = {"engine": class_name(inner), "cameras": list(self.cameras), "protocol": None}
        self.simulator: dict[str, Any] = getattr(inner, "simulator", plain)

    @property
    def is_libero(self) -> bool:
        """Whether it is scored under one of LIBERO's protocols, and can be perturbed and filmed as LIBERO can."""
        return self.simulator["protocol"] is not None

    @property
    def conditions(self) -> dict[str, Any]:
        """What must stay the same for its episodes to belong to one run."""
        frames = {camera: self.frame_size(camera) for camera in self.cameras}
        return {"scene": self.scene, "step_limits": self.step_limits, "frames": frames}

    @property
    def repeats_starts(self) -> bool:
        """Whether one placement always gives the same start. Asking may reset the environment."""
        return getattr(self._inner, "repeats_starts", False)

    @property
    def why_starts_differ(self) -> str:
        """The reason, where `repeats_starts` is false."""
        return getattr(self._inner, "why_starts_differ", None) or "its `repeats_starts` is not true"

    def frame_size(self, camera: str) -> int | None:
        """Return the side of a camera's frames, if the environment declares it."""
        return self._spaces[camera].shape[0] if camera in self._spaces else None

    @property
    def has_image_size(self) -> bool:
        """Whether `env.image_size` sets the size of its frames."""
        return "image_size" in self.simulator

    def framed(self, obs: dict, framing: Framing | None) -> dict:
        """Return the newest observation, with its frames as a policy of this framing wants them."""
        if framing is None or self._frames_itself:
            return obs
        whole = obs
        # A `GymEnv` has stretched its frames by area, on their device. Any other framing starts from the camera's own.
        if hasattr(self._inner, "whole_frames") and framing != Framing(framing.size, filter="area"):
            whole = self._inner.whole_frames()
        cameras = [camera for camera in self.cameras if not is_unchanged(whole[camera].shape[1:3], framing, camera)]
        return obs | {camera: all_framed(on_host(whole[camera]), framing, camera) for camera in cameras}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        """As `Env.reset`."""
        started = time.monotonic()
        obs, info = self._env.reset(seed=seed, options=options)
        self.seconds += time.monotonic() - started
        return obs, self._completed("reset", obs, info)

    def step(self, actions: np.ndarray, rows: list[int]) -> tuple[dict, np.ndarray, np.ndarray, np.ndarray, dict]:
        """As `Env.step`. With `overlap`, only `rows` move."""
        started = time.monotonic()
        outcome = self._inner.step(actions, rows) if self.overlap else self._env.step(actions)
        self.seconds += time.monotonic() - started
        obs, reward, terminated, truncated, info = outcome
        return obs, reward, terminated, truncated, self._completed("step", obs, info)

    def snapshot(self) -> list[Any]:
        """Return each row's snapshot."""
        if not self.restores_states:
            raise UserError(f"This {class_name(self._inner)} has no snapshots. LIBERO has them, on engine=cpu.")
        return self._inner.snapshot()

    def halt(self, rows: list[int]) -> None:
        """As `Env.halt`, where the environment allows it."""
        if rows and hasattr(self._inner, "halt"):
            self._inner.halt(rows)

    def close(self) -> None:
        """As `Env.close`."""
        if hasattr(self._env, "close"):
            self._env.close()

    def _completed(self, method: str, obs: dict, info: dict) -> dict[str, Any]:
        rows = self.num_envs
        source = f"{class_name(self._inner)}.{method}"
        if not isinstance(obs, dict) or len(getattr(obs.get("state"), "shape", ())) != 2 or len(obs["state"]) != rows:
            raise UserError(f"{source} must return an observation with `state` [B, S], where B is {rows}.")
        for key in _REQUIRED_INFO:
            if key not in info or len(info[key]) != rows:
                raise UserError(f"{source} must return an info with `{key}` for each of its {rows} rows.")
        defaults = {
            "progress": np.asarray(info["success"], float),
            "cost": np.zeros(rows),
            "privileged": np.zeros((rows, 0), np.float32),
            "diverged": np.zeros(rows, bool),
            "failed": np.zeros(rows, bool),
            "objects": [{}] * rows,
            "stage": [None] * rows,
        }
        return defaults | info


def adapt_env(env: Any) -> EnvAdapter:
    """Return the adapter of an `Env`. One that is adapted already is returned as it is."""
    return env if isinstance(env, EnvAdapter) else EnvAdapter(env)
