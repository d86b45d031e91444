"""Any gymnasium vector environment, as one that `train` and `eval` can use. docs/engines.md is its manual.

Many of them can neither hold a row still nor reset it alone. So rows play in rounds: all start together, and what a
row does after its episode has ended is ignored.
"""

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from vla_rl._support.errors import UserError, check_choice, check_count
from vla_rl.sim._adapters import keys
from vla_rl.sim._engine import checked_chunks, names
from vla_rl.sim.tasks import OTHER_SIMULATORS, Task
from vla_rl.types import RESERVED_PLACEMENTS, ActionSpec, on_host

__all__ = ["GymEnv"]


class GymEnv(VectorEnv):
    """`simulator` is a name, or a function of the task and the number of rows that makes the vector environment."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.DISABLED}  # type: ignore[misc]
    resets_rows_alone = False
    knows_truth = False

    def __init__(
        self,
        num_envs: int,
        tasks: str | Sequence[str],
        *,
        simulator: str | Callable[[str, int], VectorEnv] = "gymnasium",
        settings: Mapping[str, Any] | None = None,
        state: str | Sequence[str] = keys.WHOLE,
        privileged: str | Sequence[str] = (),
        views: Mapping[str, str] | None = None,
        success: str | None = "success",
        progress: str | None = None,
        actions: str | Mapping[str, Any] | None = None,
        instruction: str | None = None,
        cameras: Sequence[str] | None = None,
        image_size: int = 64,
        max_steps: int | None = None,
    ) -> None:
        check_count("num_envs", num_envs)
        check_count("image_size", image_size, 16, 1024)
        check_count("max_steps", 1 if max_steps is None else max_steps)
        for option, value in (("settings", settings), ("views", views)):
            if not isinstance(value, Mapping | None):
                raise UserError(f"env.{option} is a mapping, as in env.{option}.NAME=VALUE, not {value!r}.")
        if len(names(tasks)) != 1 or not names(state):
            raise UserError("This simulator takes one task in env.tasks, and at least one key in env.state.")
        kind, views = "gymnasium" if callable(simulator) else simulator, views or {}
        check_choice("simulator", kind, OTHER_SIMULATORS)
        self.cameras = tuple(views) if cameras is None else names(cameras)
        if missing := [camera for camera in self.cameras if camera not in views]:
            raise UserError(f"There is no camera {missing[0]}. Give its key, as in env.views.{missing[0]}=KEY.")
        self._views, self._size = {camera: views[camera] for camera in self.cameras}, image_size
        self._vectors = {"state": names(state), "privileged": names(privileged)}
        self._success_key, self._progress_key, self._found = success, progress, {None, "terminated", "reward"}
        declared = None if actions is None else ActionSpec.declared(actions)
        task = os.fspath(names(tasks)[0]).removeprefix(f"{kind}/")
        self.num_envs, self.tasks = num_envs, [Task(f"{kind}/{task}", instruction or task)]
        if callable(simulator):
            self._inner: Any = simulator(task, num_envs)
        else:
            make = importlib.import_module(f"vla_rl.sim._adapters.{kind}").make
            self._inner = make(task, num_envs, [*self._views.values()], image_size, dict(settings or {}))
        with ExitStack() as stack:
            stack.enter_context(closing(self._inner))
            self._read_conventions(declared, max_steps)
            stack.pop_all()
        self.scene: dict[str, Any] = {"tasks": [self.tasks[0].name], "shift": None, "perturb": []}
        self.simulator: dict[str, Any] = {"engine": kind, "settings": dict(settings or {}), "success": success}
        self.simulator |= {"cameras": [*self.cameras], "image_size": image_size, "protocol": None, "rows": num_envs}

    def _read_conventions(self, declared: ActionSpec | None, max_steps: int | None) -> None:
        facts, box = self._inner.metadata, self._inner.single_action_space
        if not isinstance(box, spaces.Box) or len(box.shape) != 1:
            raise UserError(f"The actions are {box}. Only a vector of real numbers will do: wrap the environment.")
        if "autoreset_mode" not in facts:
            raise UserError("The environment does not say when it resets a row. Set its metadata['autoreset_mode'].")
        if not (max_steps := max_steps or facts.get("max_steps")):
            raise UserError("The environment states no step limit. Set env.max_steps.")
        self._mode, self.step_limits = AutoresetMode(facts["autoreset_mode"]), [max_steps]
        low, high = (np.where(box.bounded_below & box.bounded_above, *pair) for pair in ((box.low, -1), (box.high, 1)))
        self._centre, self._reach, size = (low + high) / 2, (high - low) / 2, len(low)
        rate, scale = float(facts.get("render_fps") or 20), tuple(map(float, self._reach))
        self.action_spec = declared or ActionSpec(facts.get("actions", "native"), size, rate, "native", 1.0, scale)
        if self.action_spec.size != size:
            raise UserError(f"The simulator takes {size} numbers, not {self.action_spec.size}. Set env.actions=null.")
        self.single_action_space, self._ended = spaces.Box(-1, 1, (size,)), np.ones(self.num_envs, bool)
        images = {camera: spaces.Box(0, 255, (self._size, self._size, 3), np.uint8) for camera in self.cameras}
        state = spaces.Box(-np.inf, np.inf, tuple(self.reset()[0]["state"].shape[1:]))
        self.single_observation_space = spaces.Dict(images | {"state": state})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        """A `placement` becomes a seed: each row's own where the environment takes those, or else the first row's."""
        options, rows = options or {}, self.num_envs
        playing = np.broadcast_to(options.get("reset_mask", True), rows).astype(bool)
        if "start" in options or (~playing & ~self._ended).any():
            raise UserError("This environment resets all its rows together, and has no official starts.")
        super().reset(seed=seed)
        ids = np.broadcast_to(options.get("placement", self.np_random.integers(RESERVED_PLACEMENTS, size=rows)), rows)
        seeds = (ids % 2**29 * 4 + ids // RESERVED_PLACEMENTS % 4).tolist()  # 31 bits, and the sets stay apart
        each = isinstance(self._inner.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        first = self._mapped(self._inner.reset(seed=seeds if each else seeds[0])[0])
        self._seen = {name: keys.library(values).asarray(values, copy=True) for name, values in first.items()}
        self._ended, self._elapsed, self._progress = ~playing, 0, np.zeros(rows)
        self._flags = {name: np.zeros(rows, bool) for name in ("success", "failed", "diverged")}
        return self._observe(), self._info(np.zeros(rows, np.int64))

    def step(self, actions: Any) -> tuple[dict, np.ndarray, np.ndarray, np.ndarray, dict]:
        """Actions run from -1 to 1, over the environment's own bounds. The reward is its own, summed over the chunk."""
        steps, earned = np.zeros(self.num_envs, np.int64), np.zeros(self.num_envs)
        for action in checked_chunks(actions, self.num_envs, self.action_spec.size).clip(-1, 1).swapaxes(0, 1):
            if (live := ~self._ended).any():
                steps, earned = steps + live, earned + self._step_once(action * live[:, None], live)
        terminated = self._flags["success"] | self._flags["failed"]
        return self._observe(), earned, terminated, self._ended & ~terminated, self._info(steps)

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "_inner"):
            self._inner.close()

    def halt(self, rows: list[int]) -> None:
        self._ended[rows] = True

    @property
    def repeats_starts(self) -> bool:
        return self.why_starts_differ is None

    @cached_property
    def why_starts_differ(self) -> str | None:
        """Why one placement does not always give one start, if it does not. This is tried, not taken on trust."""
        starts = []
        for _ in range(2):
            self.reset(options={"placement": 1})
            starts.append([on_host(values).astype(float) for values in self._seen.values()])
            self.step(np.ones((self.num_envs, self.action_spec.size)) / 2)

        def differ(first: np.ndarray, second: np.ndarray) -> bool:
            return np.abs(first - second).mean() > (0.5 if first.ndim == 4 else 1e-5)  # renderers add some noise

        if any(differ(values, values[:1]) for values in starts[0]):
            return "its rows start differently from one seed"
        return "one seed gives another start each time" if any(map(differ, *starts)) else None

    def _step_once(self, action: np.ndarray, live: np.ndarray) -> np.ndarray:
        xp, device = keys.library(self._seen["state"]), self._seen["state"].device
        obs, *outcome, info = self._inner.step(
            xp.asarray(self._centre + self._reach * action, dtype=xp.float32, device=device)
        )
        reward, terminated, truncated = (on_host(values).reshape(-1) for values in outcome)
        terminated, done = terminated.astype(bool), np.logical_or(terminated, truncated)
        renewed = done & (self._mode == AutoresetMode.SAME_STEP)  # `obs` and `info` already show their next episode
        sound = self._keep(obs, live & ~renewed)
        final = info.get("final_obs", info.get("final_observation"))
        if (live & renewed).any() and final is not None:  # without it, the last observation stands
            sound &= self._keep(final, live & renewed)
        self._elapsed += 1
        ends = live & (done | (self._elapsed >= self.step_limits[0]))
        told = {"terminated": terminated, "reward": reward}
        solved = self._fact(self._success_key, "success", info, told, renewed, ends.any()) > 0
        progress = self._fact(self._progress_key, "progress", info, told, renewed, ends.any())
        sound &= np.isfinite(reward + progress)
        self._progress = np.where(live & sound, np.maximum(progress.clip(0, 1), solved), self._progress)
        for name, flag in (("success", solved & sound), ("failed", terminated & ~solved), ("diverged", ~sound)):
            self._flags[name] |= live & flag
            ends |= live & flag
        self._ended |= ends
        if self._mode == AutoresetMode.DISABLED and done.any():  # or it would refuse the next step
            self._inner.reset(options={"reset_mask": done})
        return np.where(live & sound, reward, 0)

    def _fact(self, key: str | None, option: str, info: dict, told: dict, renewed: np.ndarray, due: bool) -> np.ndarray:
        """[B]. gymnasium leaves a key out of a step in which no row gives it, so it is missed only once it is `due`."""
        now = dict(keys.leaves(info)) | told
        last = now | dict(keys.leaves(info.get("final_info", {}))) if renewed.any() else now
        if key in last:
            self._found.add(key)
        elif due and key not in self._found:
            offered = ", ".join(name for name in last if "/" not in name and not name.startswith("_"))
            raise UserError(
                f"An episode ended, and its info has no {key}. Set env.{option} to null or one of: {offered}."
            )
        values = [on_host(source.get(key or "", 0.0)).astype(float).reshape(-1) for source in (last, now)]
        return np.where(renewed, *values)

    def _keep(self, obs: Any, rows: np.ndarray) -> np.ndarray:
        """Take these rows' observations. False for each of them that is not finite, and was left as it was."""
        if isinstance(obs, np.ndarray) and obs.dtype == object:  # gymnasium's final ones come a row each, or None
            own = [dict(keys.leaves(obs[row if wanted else rows.argmax()])) for row, wanted in enumerate(rows)]
            obs = {name: np.stack([each[name] for each in own]) for name in own[0]}
        new = self._mapped(obs)
        sound = np.isfinite(np.hstack([on_host(new[name]) for name in self._vectors if name in new])).all(1) | ~rows
        taken = np.flatnonzero(rows & sound).tolist()
        for name, values in new.items():
            self._seen[name][taken] = values[taken]
        return sound

    def _mapped(self, obs: Any) -> dict[str, Any]:
        flat = dict(keys.leaves(obs))
        vectors = {name: keys.vectors(flat, wanted, name) for name, wanted in self._vectors.items() if wanted}
        return {camera: keys.frames(flat, key) for camera, key in self._views.items()} | vectors

    def _observe(self) -> dict[str, Any]:
        images = {camera: keys.resized(self._seen[camera], self._size) for camera in self.cameras}
        return images | {"state": self._seen["state"] + 0}  # a copy

    def _info(self, steps: np.ndarray) -> dict[str, Any]:
        rows, (task,) = self.num_envs, self.tasks
        info = {name: flags.copy() for name, flags in self._flags.items()}
        info |= {"steps": steps, "progress": self._progress, "cost": np.zeros(rows)}
        info["privileged"] = on_host(self._seen.get("privileged", np.zeros((rows, 0), np.float32))).copy()
        return info | {"task": [task.name] * rows, "instruction": [task.instruction] * rows}
