"""Any gymnasium vector environment, as one that `train` and `eval` can use. docs/engines.md is its manual.

Many of them can neither hold a row still nor reset it alone. So rows play in rounds: all start together, and what a
row does after its episode has ended is ignored.
"""

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from vla_rl._settings.envs import WHOLE_OBSERVATION, GymSettings
from vla_rl._support.errors import UserError, check_count
from vla_rl.sim._adapters import keys
from vla_rl.sim._arrays import as_names, checked_chunks
from vla_rl.sim.tasks import Task
from vla_rl.types import RESERVED_PLACEMENTS, ActionSpec, on_host

__all__ = ["GymEnv"]

_DEFAULT_RATE_HZ = 20
# Two observations differ if their mean absolute difference is above these. Renderers add some noise.
_FRAME_TOLERANCE = 0.5
_VECTOR_TOLERANCE = 1e-5


class GymEnv(VectorEnv):
    """One task of another simulator, as a `vla_rl.protocols.Env`.

    `simulator` is a name, or a function of the task and the number of rows that makes the vector environment. The other
    arguments are the command line's `env.` keys, which `vla-rl eval env=gymnasium --help` lists.
    """

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.DISABLED}  # type: ignore[misc]
    resets_rows_alone = False
    knows_truth = False
    _inner: Any = None  # the simulator's own vector environment

    def __init__(
        self,
        num_envs: int,
        tasks: str | Sequence[str],
        *,
        simulator: str | Callable[[str, int], VectorEnv] = GymSettings.simulator,
        settings: Mapping[str, Any] | None = GymSettings.settings,
        state: str | Sequence[str] = WHOLE_OBSERVATION,
        privileged: str | Sequence[str] = GymSettings.privileged,
        views: Mapping[str, str] | None = GymSettings.views,
        success: str | None = GymSettings.success,
        progress: str | None = GymSettings.progress,
        actions: str | Mapping[str, Any] | None = GymSettings.actions,
        instruction: str | None = GymSettings.instruction,
        cameras: Sequence[str] | None = GymSettings.cameras,
        image_size: int = 64,
        max_steps: int | None = GymSettings.max_steps,
        action_range: float = GymSettings.action_range,
    ) -> None:
        kind = "gymnasium" if callable(simulator) else simulator
        GymSettings(
            simulator=kind,
            tasks=tasks,
            settings=settings,
            state=state,
            privileged=privileged,
            views=views,
            success=success,
            progress=progress,
            instruction=instruction,
            cameras=cameras,
            image_size=image_size,
            max_steps=max_steps,
            num_envs=num_envs,
            action_range=action_range,
        )
        check_count("image_size", image_size)  # only a command can take it from a policy
        if len(as_names(tasks)) != 1 or not as_names(state):
            raise UserError("This simulator takes one task in env.tasks, and at least one key in env.state.")
        declared_actions = None if actions is None else ActionSpec.declared(actions)
        task = os.fspath(as_names(tasks)[0]).removeprefix(f"{kind}/")
        settings = dict(settings or {})

        self.num_envs = num_envs
        self.tasks = [Task(f"{kind}/{task}", instruction or task)]
        self._frame_keys = _frame_keys(views or {}, cameras)
        self.cameras = tuple(self._frame_keys)
        self._image_size = image_size
        self._vector_keys = {"state": as_names(state)}
        if as_names(privileged):
            self._vector_keys["privileged"] = as_names(privileged)
        self._success_signal = keys.Signal("success", success)
        self._progress_signal = keys.Signal("progress", progress)
        self._ended = np.ones(num_envs, bool)

        # What results and checkpoints record of this environment.
        self.scene: dict[str, Any] = {"tasks": [self.tasks[0].name], "shift": None, "perturb": []}
        self.simulator: dict[str, Any] = {
            "engine": kind,
            "settings": settings,
            "success": success,
            "cameras": list(self.cameras),
            "image_size": image_size,
            "protocol": None,
            "rows": num_envs,
        }

        if callable(simulator):
            self._inner = simulator(task, num_envs)
        else:
            adapter = importlib.import_module(f"vla_rl.sim._adapters.{kind}")
            self._inner = adapter.make(task, num_envs, list(self._frame_keys.values()), image_size, dict(settings))
        try:
            self._read_actions(declared_actions, action_range)
            self._read_endings(max_steps)
            self._read_observations()
        except BaseException:
            self._inner.close()
            raise

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        """Start a round, and return the observation and info. Rows outside `reset_mask` sit it out.

        A `placement` becomes a seed: each row's own where the environment takes those, or else the first row's.
        """
        options = options or {}
        playing = np.broadcast_to(options.get("reset_mask", True), self.num_envs).astype(bool)
        if "start" in options or (~playing & ~self._ended).any():
            raise UserError("This environment resets all its rows together, and has no official starts.")
        super().reset(seed=seed)
        drawn = self.np_random.integers(RESERVED_PLACEMENTS, size=self.num_envs)
        placements = np.broadcast_to(options.get("placement", drawn), self.num_envs)
        # 31 bits. The lowest two keep training, reserved and test placements apart.
        seeds = (placements % 2**29 * 4 + placements // RESERVED_PLACEMENTS % 4).tolist()
        seeds_each_row = isinstance(self._inner.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        obs, _ = self._inner.reset(seed=seeds if seeds_each_row else seeds[0])

        # Each row's last observation within its episode.
        self._latest = {name: keys.copied(values) for name, values in self._select(obs).items()}
        self._ended = ~playing
        self._elapsed = 0
        self._progress = np.zeros(self.num_envs)
        self._success = np.zeros(self.num_envs, bool)
        self._failed = np.zeros(self.num_envs, bool)
        self._diverged = np.zeros(self.num_envs, bool)
        return self._observe(), self._info(np.zeros(self.num_envs, np.int64))

    def step(self, actions: Any) -> tuple[dict, np.ndarray, np.ndarray, np.ndarray, dict]:
        """Run actions [B, A] or chunks [B, H, A], and return the observation, reward, terminated, truncated and info.

        Actions run from -1 to 1, over the environment's own bounds. The reward is its own, summed over the chunk.
        """
        chunks = checked_chunks(actions, self.num_envs, self.action_spec.size).clip(-1, 1)
        steps = np.zeros(self.num_envs, np.int64)
        rewards = np.zeros(self.num_envs)
        for action in chunks.swapaxes(0, 1):
            live = ~self._ended
            if not live.any():
                break
            rewards += self._step_once(action * live[:, None], live)
            steps += live
        terminated = self._success | self._failed
        truncated = self._ended & ~terminated
        return self._observe(), rewards, terminated, truncated, self._info(steps)

    def whole_frames(self) -> dict[str, Any]:
        """Return each camera's newest frames [B, h, w, 3], at the simulator's own size."""
        return {camera: self._latest[camera] for camera in self.cameras}

    def halt(self, rows: list[int]) -> None:
        """End these rows' episodes, so that the round need not wait for them."""
        self._ended[rows] = True

    def close_extras(self, **kwargs: Any) -> None:
        """Close the simulator. gymnasium's `close` calls this once."""
        if self._inner is not None:
            self._inner.close()

    @property
    def repeats_starts(self) -> bool:
        """Whether one placement always gives the same start. The first use tries it, which resets every row."""
        return self.why_starts_differ is None

    @cached_property
    def why_starts_differ(self) -> str | None:
        """Why one placement does not always give one start, or None if it does. This is tried, not taken on trust."""
        first = self._try_start()
        second = self._try_start()
        if any(_differ(values, values[:1]) for values in first):
            return "its rows start differently from one seed"
        if any(_differ(a, b) for a, b in zip(first, second, strict=True)):
            return "one seed gives another start each time"
        return None

    def _try_start(self) -> list[np.ndarray]:
        """Return what all rows observe at one placement. They then move, so that a reset has something to undo."""
        self.reset(options={"placement": 1})
        observed = [on_host(values).astype(float) for values in self._latest.values()]
        self.step(np.full((self.num_envs, self.action_spec.size), 0.5))
        return observed

    def _read_actions(self, declared: ActionSpec | None, unbounded_range: float) -> None:
        box = self._inner.single_action_space
        if not isinstance(box, spaces.Box) or len(box.shape) != 1:
            raise UserError(f"The actions are {box}. Only a vector of real numbers will do: wrap the environment.")
        bounded = box.bounded_below & box.bounded_above
        low = np.where(bounded, box.low, -unbounded_range)
        high = np.where(bounded, box.high, unbounded_range)
        self._action_centre = (low + high) / 2
        self._action_scale = (high - low) / 2
        size = len(low)
        self.action_spec = declared or ActionSpec(
            space=self._inner.metadata.get("actions", "native"),
            size=size,
            rate_hz=float(self._inner.metadata.get("render_fps") or _DEFAULT_RATE_HZ),
            rotation="native",
            gripper_closed=1.0,
            scale=tuple(float(scale) for scale in self._action_scale),
        )
        if self.action_spec.size != size:
            raise UserError(f"The simulator takes {size} numbers, not {self.action_spec.size}. Set env.actions=null.")
        self.single_action_space = spaces.Box(-1, 1, (size,))

    def _read_endings(self, max_steps: int | None) -> None:
        metadata = self._inner.metadata
        if "autoreset_mode" not in metadata:
            raise UserError("The environment does not say when it resets a row. Set its metadata['autoreset_mode'].")
        self._autoreset = AutoresetMode(metadata["autoreset_mode"])
        limit = max_steps or metadata.get("max_steps")
        if not limit:
            raise UserError("The environment states no step limit. Set env.max_steps.")
        self.step_limits = [limit]

    def _read_observations(self) -> None:
        obs, _ = self.reset()
        frame_shape = (self._image_size, self._image_size, 3)
        boxes: dict[str, spaces.Space] = {camera: spaces.Box(0, 255, frame_shape, np.uint8) for camera in self.cameras}
        boxes["state"] = spaces.Box(-np.inf, np.inf, tuple(obs["state"].shape[1:]))
        self.single_observation_space = spaces.Dict(boxes)

    def _step_once(self, action: np.ndarray, live: np.ndarray) -> np.ndarray:
        """Run one action [B, A], note what became of the `live` rows, and return their rewards."""
        state = self._latest["state"]
        xp = keys.library(state)
        native = xp.asarray(self._action_centre + self._action_scale * action, dtype=xp.float32, device=state.device)
        obs, reward, terminated, truncated, info = self._inner.step(native)
        reward = on_host(reward).reshape(-1)
        terminated = on_host(terminated).reshape(-1).astype(bool)
        done = np.logical_or(terminated, on_host(truncated).reshape(-1))
        self._elapsed += 1
        ends = live & (done | (self._elapsed >= self.step_limits[0]))

        # For these rows, `obs` and `info` already show the next episode.
        restarted = done & (self._autoreset == AutoresetMode.SAME_STEP)
        finite = self._take_observations(obs, live & ~restarted)
        final_obs = info.get("final_obs", info.get("final_observation"))
        if (live & restarted).any() and final_obs is not None:  # without it, the last observation stands
            finite &= self._take_observations(final_obs, live & restarted)

        signals = dict(keys.leaves(info)) | {"terminated": terminated, "reward": reward}
        solved = self._success_signal.read(signals, restarted, required=ends.any()) > 0
        progress = self._progress_signal.read(signals, restarted, required=ends.any())
        finite &= np.isfinite(reward + progress)
        self._progress = np.where(live & finite, np.maximum(progress.clip(0, 1), solved), self._progress)
        self._success |= live & solved & finite
        self._failed |= live & terminated & ~solved
        self._diverged |= live & ~finite
        self._ended |= ends | self._success | self._failed | self._diverged

        if self._autoreset == AutoresetMode.DISABLED and done.any():  # or it would refuse the next step
            self._inner.reset(options={"reset_mask": done})
        return np.where(live & finite, reward, 0)

    def _take_observations(self, obs: Any, rows: np.ndarray) -> np.ndarray:
        """Keep the observations of `rows`, a mask. Return False for each that is not finite, and was not kept."""
        if isinstance(obs, np.ndarray) and obs.dtype == object:
            obs = keys.stacked(obs, rows)
        selected = self._select(obs)
        vectors = np.hstack([on_host(selected[name]) for name in self._vector_keys])
        finite = np.isfinite(vectors).all(1) | ~rows
        taken = np.flatnonzero(rows & finite).tolist()
        for name, values in selected.items():
            self._latest[name][taken] = values[taken]
        return finite

    def _select(self, obs: Any) -> dict[str, Any]:
        """Return the cameras' frames, `state` and perhaps `privileged`, from the simulator's own observation."""
        flat = dict(keys.leaves(obs))
        vectors = {name: keys.vectors(flat, wanted, name) for name, wanted in self._vector_keys.items()}
        frames = {camera: keys.frames(flat, key) for camera, key in self._frame_keys.items()}
        return frames | vectors

    def _observe(self) -> dict[str, Any]:
        observation = {camera: keys.resized(self._latest[camera], self._image_size) for camera in self.cameras}
        observation["state"] = keys.copied(self._latest["state"])
        return observation

    def _info(self, steps: np.ndarray) -> dict[str, Any]:
        (task,) = self.tasks
        privileged = self._latest.get("privileged", np.zeros((self.num_envs, 0), np.float32))
        return {
            "success": self._success.copy(),
            "failed": self._failed.copy(),
            "diverged": self._diverged.copy(),
            "steps": steps,
            "progress": self._progress,
            "cost": np.zeros(self.num_envs),
            "privileged": on_host(privileged).copy(),
            "task": [task.name] * self.num_envs,
            "instruction": [task.instruction] * self.num_envs,
        }


def _frame_keys(views: Mapping[str, str], cameras: Sequence[str] | None) -> dict[str, str]:
    """Return the observation's key for each of `cameras`, or for every view if that is None."""
    if cameras is None:
        return dict(views)
    for camera in as_names(cameras):
        if camera not in views:
            raise UserError(f"There is no camera {camera}. Give its key, as in env.views.{camera}=KEY.")
    return {camera: views[camera] for camera in as_names(cameras)}


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    tolerance = _FRAME_TOLERANCE if first.ndim == 4 else _VECTOR_TOLERANCE
    return np.abs(first - second).mean() > tolerance
