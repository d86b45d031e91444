"""`vla_rl/Libero-v0`: LIBERO as a gymnasium vector environment. docs/simulator.md is its manual."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from vla_rl._settings.envs import CAMERAS, DEFAULT_MAX_CONTACTS, LiberoSettings, Shift
from vla_rl._settings.envs import MAX_IMAGE_SIZE as MAX_IMAGE_SIZE
from vla_rl._settings.fields import MAX_SEED, checked
from vla_rl._support.errors import UserError, check_choice, check_count
from vla_rl._support.ranks import local_size
from vla_rl.sim import _goals, _snapshots
from vla_rl.sim._arrays import STATE_SIZE, as_names, checked_chunks
from vla_rl.sim._cpu.row import unsettled
from vla_rl.sim._engine import Batch, Engine, Reading
from vla_rl.sim._memory import check_memory
from vla_rl.sim._render.camera import Camera
from vla_rl.sim._render.view import View
from vla_rl.sim._row_engine import RowEngine
from vla_rl.sim._scenes.bundle import Bundle, bundle_path, load_bundles, usable_cores
from vla_rl.sim._scenes.objects import object_poses
from vla_rl.sim._scenes.placement import MAX_DRAW as MAX_DRAW
from vla_rl.sim._scenes.starts import Start, Starts
from vla_rl.sim._tier import check_engine, tier
from vla_rl.sim.tasks import get_protocol, resolve_tasks
from vla_rl.types import LIBERO_ACTIONS, RESERVED_PLACEMENTS, on_host

__all__ = ["LiberoEnv"]

_RESET_OPTIONS = ("task", "reset_mask", "placement", "start", "draw", "sim_state", "snapshot")
_RENDER_SIZE = 256
_KINDS_OF_START = ("placement", "start", "sim_state", "snapshot")


class LiberoEnv(VectorEnv):
    """A batch of LIBERO scenes, called rows, of any mix of tasks. A finished row holds still until it is reset.

    It is a `vla_rl.protocols.Env`. The arguments are the command line's `env.` keys, which `vla-rl eval --help` lists.
    Two more are for gymnasium's own wrappers. With `autoreset`, the step after a row's last starts it from a new
    placement, and every entry of an info is an array. With `render_mode="rgb_array"`, `render` draws each row.
    """

    metadata = {"autoreset_mode": AutoresetMode.DISABLED, "render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012
    action_spec = LIBERO_ACTIONS
    resets_rows_alone = True
    repeats_starts = True
    knows_truth = True

    @checked(LiberoSettings)
    def __init__(
        self,
        num_envs: int = 1,
        tasks: str | Sequence[str | os.PathLike] = ("libero_spatial/0",),
        cameras: Sequence[str] = CAMERAS,
        image_size: int = 256,
        engine: str = LiberoSettings.engine,
        threads: int | None = LiberoSettings.threads,
        renderer: str = LiberoSettings.renderer,
        protocol: str = LiberoSettings.protocol,
        max_steps: int | None = LiberoSettings.max_steps,
        shift: Shift | None = LiberoSettings.shift,
        perturb: Sequence[str] | None = (),
        overlap: bool = LiberoSettings.overlap,
        max_contacts: int | None = LiberoSettings.max_contacts,
        autoreset: bool = False,
        render_mode: str | None = None,
    ) -> None:
        if num_envs is None or image_size is None:  # only a command can take them from a policy
            raise UserError("num_envs and image_size must be whole numbers, not None. Leave them out for the defaults.")
        LiberoSettings(num_envs=num_envs, overlap=overlap)  # the decorator does not see a default num_envs
        check_engine(engine, renderer)
        if render_mode is not None:
            check_choice("render_mode", render_mode, self.metadata["render_modes"])
        self.render_mode = render_mode
        self._autoreset = autoreset
        if autoreset:
            self.metadata = self.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}
        perturb = as_names(perturb)
        self.num_envs = num_envs
        self.cameras = as_names(cameras)
        self.overlap = overlap
        self.restores_states = engine == "cpu"
        self.tasks = resolve_tasks(tasks)
        self.step_limits = [max_steps or get_protocol(protocol).step_limit(task) for task in self.tasks]
        scenes = {(bundle_path(task), task.variant and task.variant.arm) for task in self.tasks}
        check_memory(num_envs, len(scenes), len(self.cameras), image_size, engine, renderer, max_contacts)
        self._set_spaces(image_size)

        # What results and checkpoints record of this environment.
        self.scene: dict[str, Any] = {
            "tasks": [task.name for task in self.tasks],
            "shift": _as_json(shift),
            "perturb": list(perturb),
        }
        self.simulator: dict[str, Any] = {
            "engine": engine,
            "cameras": list(self.cameras),
            "image_size": image_size,
            "protocol": protocol,
            "tier": "exact" if engine == "official" else tier(),
            "renderer": _renderer_of(engine, renderer) if self.cameras else None,
        }

        self._bundles = load_bundles(self.tasks)
        self._start_maker = Starts(self._bundles, shift, perturb)
        threads = min(threads or max(usable_cores() // local_size(), 1), num_envs)
        self._pool = ThreadPoolExecutor(threads)
        batch = Batch(
            rows=num_envs,
            cameras=self.cameras,
            image_size=image_size,
            noisy="noise" in perturb,
            map_rows=self._pool.map if threads > 1 else map,
        )
        self._engine: Engine
        if engine == "warp":
            for bundle in self._bundles:
                if "logic" in bundle.meta or bundle.task.variant:
                    raise UserError(
                        f"engine=warp has only LIBERO's kind of task. Use engine=cpu for {bundle.task.name}."
                    )
            from vla_rl.sim._warp.engine import WarpEngine

            self._engine = WarpEngine(batch, self._bundles, max_contacts or DEFAULT_MAX_CONTACTS)
        else:
            self._engine = RowEngine(batch, official=engine == "official", renderer=renderer)

        # Each row's present episode.
        self._task_indices = np.arange(num_envs) % len(self.tasks)
        self._elapsed = np.zeros(num_envs, np.int64)
        self._starts: dict[int, Start] = {}
        self._readings: dict[int, Reading] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        """Start episodes, and return the observation and info of all rows.

        Each option is one value, or one for each row: `reset_mask`, `task`, and one kind of start. That is a
        `placement`, an official `start` with its `draw`, a `sim_state` with its `draw`, or a `snapshot`. With none,
        placements are drawn from the generator that `seed` sets.
        """
        options = self._checked_options(options or {})
        if seed is not None:
            check_count("seed", seed, 0, MAX_SEED)
            super().reset(seed=int(seed))
        rows = np.flatnonzero(options.get("reset_mask", [True] * self.num_envs)).tolist()
        if not self._readings and len(rows) < self.num_envs:
            raise UserError("The first reset must cover every row. Leave out reset_mask.")
        if "snapshot" in options:
            self._restore({row: options["snapshot"][row] for row in rows})
            return self._engine.observe(), self._info(moved_rows=[])

        task_indices = self._task_indices.copy()
        if "task" in options:
            task_indices[rows] = [self._find_task(options["task"][row]) for row in rows]
        starts = {row: self._start(self._bundles[task_indices[row]], row, options, int(seed or 0)) for row in rows}
        self._readings.update(self._engine.reset(starts))
        self._starts.update(starts)
        self._task_indices = task_indices
        self._elapsed[rows] = 0
        return self._engine.observe(), self._info(moved_rows=[])

    def step(
        self, actions: Any, rows: Sequence[int] | None = None
    ) -> tuple[dict, np.ndarray, np.ndarray, np.ndarray, dict]:
        """Run actions [B, 7] or chunks [B, H, 7], and return the observation, reward, terminated, truncated and info.

        Only `rows` move, if they are given. A row stops within its chunk at success, divergence or its step limit.
        The reward is 1 in the call in which a row succeeds.
        """
        if not self._readings:
            raise UserError("Call reset() before step().")
        chunks = checked_chunks(actions, self.num_envs, self.action_spec.size)
        if rows is None:
            rows = range(self.num_envs)
        terminated, truncated = self._endings()
        ended = terminated | truncated
        allowed = {row: min(self._steps_left(row), chunks.shape[1]) for row in rows if not ended[row]}
        self._readings.update(self._engine.step(chunks, allowed))

        info = self._info(moved_rows=list(allowed))
        self._elapsed += info["steps"]
        reward = (info["success"] & (info["steps"] > 0)).astype(np.float32)
        if self._autoreset and ended.any():
            steps = info["steps"]
            info = self.reset(options={"reset_mask": ended})[1] | {"steps": steps, "cost": info["cost"]}
        terminated, truncated = self._endings()
        return self._engine.observe(), reward, terminated, truncated, info

    def render(self) -> Any:
        """Return each row's frame from the main camera, uint8 [h, w, 3]."""
        if self.render_mode is None:
            return None
        if self.simulator["engine"] == "cpu":
            camera = Camera("agentview", _RENDER_SIZE, _RENDER_SIZE)
            return tuple(camera.colours(*scene) for scene in self.views())
        if "agentview" not in self.cameras:
            raise UserError(f"On engine={self.simulator['engine']}, render() needs agentview among the cameras.")
        return tuple(on_host(self._engine.observe()["agentview"]))

    def views(self) -> list[tuple[Bundle, View]]:
        """Return each row's scene and what the cameras see of it. It serves `Cameras`, and is no stable API."""
        if not self._readings:
            raise UserError("Call reset() first.")
        return [(self._starts[row].bundle, self._fast_engine().view(row)) for row in range(self.num_envs)]

    def snapshot(self) -> list[dict[str, Any]]:
        """Return each row's whole state as plain data, for `reset(options={"snapshot": [...]})`.

        A restored row goes on bit for bit, with the steps that it had left. Any row of a like environment may take it.
        """
        engine = self._fast_engine()
        if not self._readings:
            raise UserError("Call reset() before snapshot().")
        snapshots = []
        for row in range(self.num_envs):
            physics, elapsed = engine.snapshot(row)
            snapshots.append(_snapshots.to_plain(physics, self._starts[row], elapsed, self.scene | self.simulator))
        return snapshots

    def halt(self, rows: list[int]) -> None:
        """End these rows' episodes, so that no more time is spent on them."""
        self._elapsed[rows] = max(self.step_limits)

    def close_extras(self, **kwargs: Any) -> None:
        """Stop the threads and the engine. gymnasium's `close` calls this once."""
        self._pool.shutdown(cancel_futures=True)
        self._engine.close()

    def _fast_engine(self) -> RowEngine:
        if not self.restores_states:
            raise UserError(f"Snapshots need engine=cpu, not {self.simulator['engine']}.")
        assert isinstance(self._engine, RowEngine)
        return self._engine

    def _restore(self, snapshots: dict[int, Any]) -> None:
        """All are checked before any row changes."""
        engine = self._fast_engine()
        restored = []
        for row, snapshot in snapshots.items():
            _snapshots.check_setting(snapshot, self.scene | self.simulator)
            task = self.scene["tasks"].index(snapshot["task"])
            bundle = self._bundles[task]
            start = self._start_maker.by_id(bundle, _snapshots.start_id(snapshot, bundle))
            restored.append((row, task, start, _snapshots.physics_of(snapshot, like=unsettled(start))))
        for row, task, start, physics in restored:
            self._task_indices[row] = task
            self._starts[row] = start
            self._elapsed[row] = snapshots[row]["elapsed"]
            self._readings[row] = engine.restore(row, start, physics, snapshots[row]["elapsed"])

    def _set_spaces(self, image_size: int) -> None:
        frame_shape = (image_size, image_size, 3)
        boxes: dict[str, Any] = {camera: spaces.Box(0, 255, frame_shape, np.uint8) for camera in self.cameras}
        boxes["state"] = spaces.Box(-np.inf, np.inf, (STATE_SIZE,), np.float32)
        self.single_observation_space = spaces.Dict(dict(boxes))
        self.observation_space = spaces.Dict({name: _batched(box, self.num_envs) for name, box in boxes.items()})
        self.single_action_space = spaces.Box(-1, 1, (self.action_spec.size,), np.float32)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def _checked_options(self, options: dict[str, Any]) -> dict[str, list]:
        """Return the options of a reset that are not None, each as a list with one entry for each row."""
        options = {key: value for key, value in options.items() if value is not None}
        for key in options:
            check_choice("reset option", key, _RESET_OPTIONS)
        kinds = [kind for kind in _KINDS_OF_START if kind in options]
        if len(kinds) > 1:
            raise UserError(f"Give either {kinds[0]} or {kinds[1]}, not both.")
        if kinds == ["snapshot"] and "task" in options:
            raise UserError("A snapshot has its own task. Leave out task.")
        if kinds == ["sim_state"] and self.simulator["engine"] == "warp":
            raise UserError("A sim_state needs engine=cpu or official, not warp.")
        if "draw" in options and kinds not in (["start"], ["sim_state"]):
            raise UserError("draw applies to an official start. Give start as well.")
        options = {key: self._for_each_row(key, value) for key, value in options.items()}
        if any(flag not in (True, False) for flag in options.get("reset_mask", ())):
            raise UserError("reset_mask holds True or False for each row.")
        return options

    def _for_each_row(self, key: str, value: Any) -> list:
        if hasattr(value, "tolist"):  # an array or a tensor
            value = value.tolist()
        if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
            return [value] * self.num_envs
        values = list(value)
        if key == "sim_state" and values and isinstance(values[0], float | int):  # one state for all rows
            return [values] * self.num_envs
        if len(values) != self.num_envs:
            raise UserError(
                f"The reset option {key} needs one entry for each of {self.num_envs} rows, not {len(values)}."
            )
        return values

    def _find_task(self, task: Any) -> int:
        """Return the index of a task that is given by its index, or by any of its names."""
        if not isinstance(task, str | os.PathLike):
            check_count("task", task, 0, len(self.tasks) - 1)
            return int(task)
        names = self.scene["tasks"]
        if task not in names:
            resolved = resolve_tasks(task)
            if len(resolved) == 1:
                task = resolved[0].name
        check_choice("task of this environment", task, names)
        return names.index(str(task))

    def _start(self, bundle: Bundle, row: int, options: dict[str, list], seed: int) -> Start:
        draw = options["draw"][row] if "draw" in options else 0
        check_count("draw", draw, 0, MAX_DRAW)
        if "sim_state" in options:
            state = _snapshots.checked_state(options["sim_state"][row], bundle)
            return self._start_maker.in_state(bundle, state, seed, int(draw))
        if "start" in options:
            if not len(bundle.starts):
                raise UserError(f"{bundle.task.name} has no official starts. Reset it with placement instead.")
            start = options["start"][row]
            check_count("start", start, 0, len(bundle.starts) - 1)
            return self._start_maker.official(bundle, int(start), seed, int(draw))
        if "placement" in options:
            placement = options["placement"][row]
            check_count("placement", placement, 0, 2**63 - 1)
        else:
            placement = self.np_random.integers(RESERVED_PLACEMENTS)
        return self._start_maker.placement(bundle, int(placement))

    def _steps_left(self, row: int) -> int:
        return self.step_limits[self._task_indices[row]] - int(self._elapsed[row])

    def _endings(self) -> tuple[np.ndarray, np.ndarray]:
        """Return gymnasium's `terminated` and `truncated`."""
        readings = [self._readings[row] for row in range(self.num_envs)]
        success = np.array([reading.success for reading in readings])
        stopped = np.array([reading.diverged or self._steps_left(row) <= 0 for row, reading in enumerate(readings)])
        return success, ~success & stopped

    def _info(self, moved_rows: list[int]) -> dict[str, Any]:
        readings = [self._readings[row] for row in range(self.num_envs)]
        starts = [self._starts[row] for row in range(self.num_envs)]
        reports = np.array([reading.report for reading in readings])
        moved = np.zeros(self.num_envs, bool)  # the other rows' readings are from an earlier call
        moved[moved_rows] = True
        info = {
            "success": np.array([reading.success for reading in readings]),
            "diverged": np.array([reading.diverged for reading in readings]),
            "steps": np.where(moved, [reading.steps for reading in readings], 0),
            "task": [start.task.name for start in starts],
            "instruction": [start.instruction for start in starts],
            "sim_state": [reading.sim_state.copy() for reading in readings],
            "fixtures": [reading.fixtures.copy() for reading in readings],
            "objects": [
                object_poses(start.bundle, reading.sim_state, reading.fixtures)
                for start, reading in zip(starts, readings, strict=True)
            ],
            "progress": reports[:, _goals.PROGRESS].copy(),
            "stage": [_goals.STAGES[int(stage)] for stage in reports[:, _goals.STAGE]],
            "cost": np.where(moved, reports[:, _goals.COST], 0.0),
            "privileged": reports[:, _goals.PRIVILEGED].astype(np.float32),
        }
        if self._autoreset:  # gymnasium's wrappers take only arrays
            info |= {key: np.fromiter(values, object) for key, values in info.items() if isinstance(values, list)}
        return info


def _renderer_of(engine: str, renderer: str) -> str:
    """Return what draws the frames. Only the cpu engine has a choice."""
    return {"cpu": renderer, "official": "opengl", "warp": "warp"}[engine]


def _as_json(shift: Any) -> Any:
    if shift is None:
        return None
    if isinstance(shift, Mapping):
        return {name: _as_json(offset) for name, offset in shift.items()}
    return [float(value) for value in shift]


def _batched(box: spaces.Box, count: int) -> spaces.Space:
    """Return what `batch_space` does, without allocating four arrays the size of a whole batch of images."""
    batched: Any = batch_space(box, 1)
    batched._shape = (count, *box.shape)
    for bound in ("low", "high", "bounded_below", "bounded_above"):
        setattr(batched, bound, np.broadcast_to(getattr(box, bound), batched.shape))
    return batched
