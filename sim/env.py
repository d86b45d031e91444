"""`vla_rl/Libero-v0`: LIBERO as a gymnasium vector environment. docs/simulator.md is its manual."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import psutil
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from vla_rl._support.errors import UserError, check_choice, check_count, check_flag, require
from vla_rl._support.ranks import local_size
from vla_rl.sim import _goals
from vla_rl.sim._bundle import Bundle, load_bundles, usable_cores
from vla_rl.sim._engine import Engine, Reading, Start, checked_chunks, names
from vla_rl.sim._objects import object_poses
from vla_rl.sim._render.view import CAMERAS
from vla_rl.sim._row_engine import RowEngine
from vla_rl.sim._starts import Shift, Starts
from vla_rl.sim._tier import tier
from vla_rl.sim.tasks import OFFICIAL_STARTS, get_protocol, resolve_tasks
from vla_rl.types import LIBERO_ACTIONS, RESERVED_PLACEMENTS

__all__ = ["LiberoEnv"]

MAX_IMAGE_SIZE = 1024
MAX_DRAW = 999
_MAX_CONTACTS = 512
_OPTIONS = ("task", "reset_mask", "placement", "start", "draw")


class LiberoEnv(VectorEnv):
    """Rows of any mix of tasks. A finished row holds still until it is reset."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.DISABLED, "render_fps": 20}  # type: ignore[misc]
    action_spec = LIBERO_ACTIONS
    resets_rows_alone = True
    repeats_starts = True
    knows_truth = True

    def __init__(
        self,
        num_envs: int = 1,
        tasks: str | Sequence[str | os.PathLike] = ("libero_spatial/0",),
        cameras: Sequence[str] = ("agentview", "wrist"),
        image_size: int = 256,
        engine: str = "cpu",
        threads: int | None = None,
        renderer: str = "cpu",
        protocol: str = "openvla",
        max_steps: int | None = None,
        shift: Shift | None = None,
        perturb: Sequence[str] = (),
        overlap: bool = False,
        max_contacts: int | None = None,
    ) -> None:
        self.cameras, self._perturb = names(cameras), names(perturb)
        check_count("num_envs", num_envs)
        check_flag("overlap", overlap)
        if overlap and num_envs == 1:
            raise UserError("overlap moves half of the rows at a time. Raise num_envs, or leave it out.")
        self.overlap = overlap  # for `collect`
        check_count("image_size", image_size, 16, MAX_IMAGE_SIZE)
        _check_engine(engine, renderer, max_contacts)
        for name, value in (("threads", threads), ("max_steps", max_steps)):
            check_count(name, 1 if value is None else value)
        for camera in self.cameras:
            check_choice("camera", camera, CAMERAS)
        self.num_envs, self.tasks, published = num_envs, resolve_tasks(tasks), get_protocol(protocol)
        self.step_limits = [max_steps or published.step_limit(task) for task in self.tasks]
        _check_memory(num_envs, len(self.tasks), len(self.cameras), image_size, engine, renderer, max_contacts)

        images = {camera: spaces.Box(0, 255, (image_size, image_size, 3), np.uint8) for camera in self.cameras}
        self.single_observation_space = spaces.Dict(images | {"state": spaces.Box(-np.inf, np.inf, (8,), np.float32)})
        self.single_action_space = spaces.Box(-1, 1, (7,), np.float32)
        self.observation_space = _batched(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

        self._bundles = load_bundles(self.tasks)
        self._starts = Starts(self._bundles, shift, self._perturb)
        # What results and checkpoints record of this environment.
        self.scene: dict[str, Any] = {"tasks": [task.name for task in self.tasks]}
        self.scene |= {"shift": _plain(shift), "perturb": [*self._perturb]}
        self.simulator: dict[str, Any] = {"engine": engine, "cameras": [*self.cameras], "image_size": image_size}
        self.simulator |= {"protocol": protocol, "tier": "exact" if engine == "official" else tier()}
        self.simulator["renderer"] = (
            {"official": "opengl", "warp": "warp"}.get(engine, renderer) if self.cameras else None
        )
        self._pool = ThreadPoolExecutor(count := min(threads or max(usable_cores() // local_size(), 1), num_envs))
        batch = (num_envs, self.cameras, image_size, "noise" in self._perturb, self._pool.map if count > 1 else map)
        self._engine: Engine
        if engine == "warp":
            from vla_rl.sim._warp.engine import WarpEngine

            self._engine = WarpEngine(*batch, self._bundles, max_contacts or _MAX_CONTACTS)
        else:
            self._engine = RowEngine(*batch, engine == "official", renderer)
        self._task = np.arange(num_envs) % len(self.tasks)
        self._elapsed = np.zeros(num_envs, np.int64)
        self._episodes: dict[int, Start] = {}
        self._readings: dict[int, Reading] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        options = {key: value for key, value in (options or {}).items() if value is not None}
        for key in options:
            check_choice("reset option", key, _OPTIONS)
        if seed is not None:
            check_count("seed", seed, 0, 2**32 - 1)
            super().reset(seed=int(seed))
        if "placement" in options and "start" in options:
            raise UserError("Give either placement or start, not both.")
        if "draw" in options and "start" not in options:
            raise UserError("draw applies to an official start. Give start as well.")
        options = {key: self._per_row(key, value) for key, value in options.items()}
        if any(flag not in (True, False) for flag in options.get("reset_mask", ())):
            raise UserError("reset_mask holds True or False for each row.")
        rows = np.flatnonzero(options.get("reset_mask", [True] * self.num_envs)).tolist()
        if len(self._readings.keys() | set(rows)) < self.num_envs:
            raise UserError("The first reset must cover every row. Leave out reset_mask.")
        tasks = {row: self._task_index(options["task"][row]) if "task" in options else self._task[row] for row in rows}
        starts = {row: self._start(self._bundles[tasks[row]], row, options, int(seed or 0)) for row in rows}
        self._readings |= self._engine.reset({row: (self._bundles[tasks[row]], starts[row]) for row in rows})
        self._task[rows], self._elapsed[rows] = list(tasks.values()), 0
        self._episodes |= starts
        return self._engine.observe(), self._info(ran=[])

    def step(
        self, actions: Any, rows: Sequence[int] | None = None
    ) -> tuple[dict, np.ndarray, np.ndarray, np.ndarray, dict]:
        if not self._readings:
            raise UserError("Call reset() before step().")
        chunks = checked_chunks(actions, self.num_envs, 7)
        ended = np.logical_or(*self._ended())
        rows = [row for row in (range(self.num_envs) if rows is None else rows) if not ended[row]]
        left = np.take(self.step_limits, self._task) - self._elapsed
        self._readings |= self._engine.step(chunks, {row: min(int(left[row]), chunks.shape[1]) for row in rows})
        info = self._info(ran=rows)
        self._elapsed += info["steps"]
        reward = (info["success"] & (info["steps"] > 0)).astype(np.float32)
        return self._engine.observe(), reward, *self._ended(), info

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._engine.close()

    def halt(self, rows: list[int]) -> None:
        """End these rows' episodes, so that no time is spent on them."""
        self._elapsed[rows] = max(self.step_limits)

    def _start(self, bundle: Bundle, row: int, options: dict[str, list], seed: int) -> Start:
        if "start" in options:
            if not len(bundle.starts):
                raise UserError(f"{bundle.task.name} has no official starts. Reset it with placement instead.")
            start, draw = options["start"][row], options["draw"][row] if "draw" in options else 0
            check_count("start", start, 0, OFFICIAL_STARTS - 1)
            check_count("draw", draw, 0, MAX_DRAW)
            return self._starts.official(bundle, int(start), seed, int(draw))
        placement = (
            options["placement"][row] if "placement" in options else self.np_random.integers(RESERVED_PLACEMENTS)
        )
        check_count("placement", placement, 0, 2**63 - 1)
        return self._starts.placement(bundle, int(placement))

    def _per_row(self, key: str, value: Any) -> list:
        value = value.tolist() if hasattr(value, "tolist") else value
        values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value] * self.num_envs
        if len(values) != self.num_envs:
            raise UserError(
                f"The reset option {key} needs one entry for each of {self.num_envs} rows, not {len(values)}."
            )
        return values

    def _task_index(self, task: Any) -> int:
        if not isinstance(task, str | os.PathLike):
            check_count("task", task, 0, len(self.tasks) - 1)
            return int(task)
        known = self.scene["tasks"]
        if task not in known and len(resolved := resolve_tasks(task)) == 1:
            task = resolved[0].name
        check_choice("task of this environment", task, known)
        return known.index(str(task))

    def _column(self, field: str) -> list:
        return [getattr(self._readings[row], field) for row in range(self.num_envs)]

    def _ended(self) -> tuple[np.ndarray, np.ndarray]:
        success, timed_out = np.array(self._column("success")), self._elapsed >= np.take(self.step_limits, self._task)
        return success, ~success & (timed_out | self._column("diverged"))

    def _info(self, ran: list[int]) -> dict[str, Any]:
        reports, moved = np.array(self._column("report")), np.zeros(self.num_envs, bool)
        moved[ran] = True
        return {
            "success": np.array(self._column("success")),
            "diverged": np.array(self._column("diverged")),
            "steps": moved * self._column("steps"),
            "task": [self.tasks[index].name for index in self._task],
            "instruction": [self._episodes[row].instruction for row in range(self.num_envs)],
            "sim_state": [state.copy() for state in self._column("sim_state")],
            "fixtures": [poses.copy() for poses in self._column("fixtures")],
            "objects": [
                object_poses(self._bundles[task], self._readings[row].sim_state, self._readings[row].fixtures)
                for row, task in enumerate(self._task)
            ],
            "progress": reports[:, _goals.PROGRESS].copy(),
            "stage": [_goals.STAGES[int(stage)] for stage in reports[:, _goals.STAGE]],
            "cost": moved * reports[:, _goals.COST],
            "privileged": reports[:, _goals.PRIVILEGED].astype(np.float32),
        }


def _plain(shift: Any) -> Any:
    if isinstance(shift, Mapping):
        return {name: _plain(offset) for name, offset in shift.items()}
    return None if shift is None else [float(value) for value in shift]


def _batched(single: spaces.Dict, count: int) -> spaces.Dict:
    """Like `batch_space`, which would allocate four arrays the size of a whole batch of images."""
    boxes = {}
    for name, box in single.items():
        boxes[name] = batched = batch_space(box, 1)
        batched._shape = (count, *box.shape)  # type: ignore[misc]
        for bound in ("low", "high", "bounded_below", "bounded_above"):
            setattr(batched, bound, np.broadcast_to(getattr(box, bound), batched._shape))
    return spaces.Dict(boxes)


def _check_engine(engine: str, renderer: str, max_contacts: int | None) -> None:
    check_choice("engine", engine, ("cpu", "warp", "official"))
    check_choice("renderer", renderer, ("cpu", "opengl"))
    if engine == "warp" and tier() == "exact":
        raise UserError(
            "engine=warp needs the warp extra, and another MuJoCo. Run scripts/setup-warp, and use .venv-warp."
        )
    if engine == "warp":
        require("mujoco_warp", "warp")
        check_count("max_contacts", _MAX_CONTACTS if max_contacts is None else max_contacts, 1, 16384)
    elif max_contacts is not None:
        raise UserError("Only engine=warp has a limit on contacts. Leave out max_contacts.")
    if renderer == "opengl" and engine != "official" and tier() != "exact":
        raise UserError("This MuJoCo's OpenGL draws other colours than LIBERO's. Leave out renderer, or use .venv.")


def _check_memory(
    rows: int, tasks: int, cameras: int, size: int, engine: str, renderer: str, max_contacts: int | None
) -> None:
    """Refuse, before anything is allocated, a batch that cannot fit. The figures are measured, and rounded up."""
    per_row = 3 * cameras * size * size * 3 + 20e3  # its own frames, this batch's, and the batch that the caller holds
    per_task, free = 15e6, _free_memory()
    if engine == "warp":
        from vla_rl.sim._warp.engine import BYTES_A_CONTACT, device

        per_row += (max_contacts or _MAX_CONTACTS) * BYTES_A_CONTACT
        per_task, free = 15e6 + 50e6 * bool(cameras), free if device().is_cpu else device().free_memory
    elif engine == "official":
        per_row += 2.4e9 if cameras else 1.2e9
    elif cameras:
        per_task += 800e6 if renderer == "opengl" else 5e6
    if (needed := rows * per_row + tasks * per_task) > free:
        fit = max(int((free - tasks * per_task) / per_row), 0)
        raise UserError(
            f"num_envs={rows} needs about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free. "
            f"Lower num_envs to {fit} or fewer, or use fewer tasks or a smaller image_size."
        )


def _free_memory() -> float:
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's or a batch job's limit, which psutil does not see
    text = limit.read_text().strip() if limit.exists() else ""
    return min(psutil.virtual_memory().available, int(text) if text.isdigit() else np.inf)
