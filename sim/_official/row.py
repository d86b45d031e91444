"""One row of the official engine: LIBERO itself, in a process of its own, behind the fast engine's interface."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._support.console import say
from vla_rl.sim import _goals
from vla_rl.sim._arrays import arm_state
from vla_rl.sim._engine import IDLE, SETTLE_STEPS, Reading
from vla_rl.sim._official import libero
from vla_rl.sim._render.opengl import Backdrop
from vla_rl.sim._render.view import MUJOCO_CAMERAS, Appearance, aim_camera_and_lights
from vla_rl.sim._scenes import plus_poses
from vla_rl.sim._scenes.assets import ensure_assets
from vla_rl.sim._scenes.physics import fixture_bodies, fixture_poses, place_fixtures
from vla_rl.sim._scenes.starts import OfficialDraw, Start
from vla_rl.sim._worker import Worker, WorkerDied
from vla_rl.sim.tasks import Task


class OfficialRow:
    """A `Row`. If its process dies, as OpenGL drivers make it do, a new one replays the episode so far."""

    def __init__(self, cameras: tuple[str, ...], size: int) -> None:
        self._arguments = (ensure_assets(), cameras, size)
        self._worker: Worker | None = None
        self._fork: str | None = None  # whose code that process has imported
        self._calls: list[tuple[str, Any]] = []  # of this episode

    def reset(self, start: Start) -> Reading:
        """Go to `start`, and let the scene settle."""
        self._calls = []
        if start.task.fork != self._fork:
            self.close()
            self._fork = start.task.fork
        return self._call("reset", start)

    def step(self, actions: np.ndarray) -> Reading:
        """Run actions [H, 7]. Success or divergence stops it."""
        return self._call("step", actions)

    def close(self) -> None:
        """End its process."""
        if self._worker:
            self._worker.close()
            self._worker = None

    def _call(self, method: str, argument: Any) -> Reading:
        self._calls.append((method, argument))
        if self._worker:
            try:
                return self._worker.call(method, argument)
            except WorkerDied:
                say("A LIBERO process died. Replaying its episode in a new one.")
                self.close()
        self._worker = Worker(f"{__name__}:OfficialSimulator", *self._arguments, self._fork)
        for call in self._calls:
            reading = self._worker.call(*call)
        return reading


class OfficialSimulator:
    """Runs in the row's process. It changes nothing of LIBERO, except that it skips the frames that nobody sees."""

    def __init__(self, assets: Path, cameras: tuple[str, ...], size: int, fork: str | None) -> None:
        if fork:
            libero.import_fork(Path(fork), opengl=bool(cameras))
        else:
            libero.import_libero(assets, opengl=bool(cameras))
        self._cameras = tuple(MUJOCO_CAMERAS[name] for name in cameras)
        self._size = size
        self._drawing = False  # whether the next step draws frames
        self._env: Any = None
        # What the environment was made for, and how often it has been reset since.
        self._task: Task | None = None
        self._seed: int | None = None
        self._resets = 0

    def reset(self, start: Start) -> Reading:
        """Go to `start` as the published harnesses do: reset, set the state, and take the idle steps."""
        bundle = start.bundle
        # The start's state overwrites all that a reset draws, except for fixtures. Without any, one reset will do.
        self._reset_env(start.task, start.official if len(start.layout.fixtures) else None)
        env = self._env
        model = env.sim.model._model
        self._data = env.sim.data._data
        bodies = fixture_bodies(bundle.meta)
        if not start.official:
            place_fixtures(model, bodies, start.layout.fixtures)
        self._fixtures = fixture_poses(model, bodies)
        if self._cameras and start.appearance != Appearance():
            aim_camera_and_lights(model, bundle.model, start.appearance)
            Backdrop(bundle, model, env.sim._render_context_offscreen.con).show(start.appearance.patterns)

        self._has_logic = "logic" in bundle.meta
        if self._has_logic:  # LIBERO itself judges only a conjunction of its own predicates
            env.env._check_success = lambda: False
        self._skip_unseen_frames()
        if start.sim_state is None:
            env.set_init_state(np.r_[0.0, start.layout.qpos, np.zeros(model.nv)])
            for step in range(SETTLE_STEPS):
                self._drawing = step == SETTLE_STEPS - 1
                observation = env.step(IDLE)[0]
        else:
            self._drawing = True
            observation = env.set_init_state(start.sim_state)

        judge = functools.partial(libero.judge, env.env) if start.task.fork else None
        self._checker = _goals.GoalChecker(bundle.meta, model, self._data, judge)
        self._goal_memory = self._checker.new_memory()
        report = np.zeros(_goals.REPORT_SIZE)
        self._checker.check(self._goal_memory, report)
        report[_goals.COST] = 0
        self._last = replace(self._read(observation, report), diverged=self._diverged())
        return self._last

    def step(self, actions: np.ndarray) -> Reading:
        """Run actions [H, 7]. Success is LIBERO's own verdict, and our goal check runs beside it."""
        report = np.zeros(_goals.REPORT_SIZE)
        disputed = 0
        for steps, action in enumerate(actions, 1):
            self._drawing = steps == len(actions)
            self._env.env.timestep = 0  # the step limit is the caller's, not robosuite's 1000
            observation, _, success, _ = self._env.step(action)
            if self._diverged():
                return replace(self._last, steps=steps, diverged=True)
            holds = self._checker.check(self._goal_memory, report)
            if self._has_logic:
                success = holds
            if holds != success:
                disputed += 1
            if success:
                break
        if not self._drawing:  # success came before the chunk's end
            observation = dict(observation)
            for name in self._cameras:
                observation[f"{name}_image"] = self._env.sim.render(self._size, self._size, camera_name=name)
        self._last = replace(self._read(observation, report), steps=steps, success=bool(success), disputed=disputed)
        return self._last

    def _reset_env(self, task: Task, official: OfficialDraw | None) -> None:
        """Leave the environment as `seed(seed)` and `draw + 1` resets leave a new one. With no draw, just reset it."""
        seed = official.seed if official else None
        reusable = task == self._task
        if official and (seed != self._seed or official.draw < self._resets):
            reusable = False  # its random stream is another, or is past this draw
        if not reusable:
            if self._env:
                self._env.close()
            libero.move_home(plus_poses.home_offset(task.variant.arm) if task.variant and task.variant.arm else None)
            self._env = libero.make_env(task, self._cameras, self._size)
            self._env.seed(seed)
            self._resets = 0
        self._task = task
        self._seed = seed
        # The wrapper's reset tries again after every error, which on a user's file could go on for ever.
        reset = self._env.env.reset if task.bddl else self._env.reset
        resets = official.draw + 1 - self._resets if official else 1
        for _ in range(resets):
            reset()
            self._resets += 1

    def _skip_unseen_frames(self) -> None:
        """Make each camera repeat an old frame unless `_drawing` is set."""
        self._drawing = False

        def gated(draw: Any, old_frame: np.ndarray) -> Any:
            return functools.wraps(draw)(lambda cache: draw(cache) if self._drawing else old_frame)

        for name in self._cameras:
            camera = self._env.env._observables[f"{name}_image"]
            camera._sensor = gated(camera._sensor, camera.obs)

    def _diverged(self) -> bool:
        """MuJoCo answers a bad position, velocity or acceleration by resetting itself and counting a warning."""
        return bool(self._data.warning.number[3:6].any())

    def _read(self, observation: dict[str, np.ndarray], report: np.ndarray) -> Reading:
        quat = np.roll(observation["robot0_eef_quat"], 1)  # from xyzw
        state = arm_state(observation["robot0_eef_pos"], quat, observation["robot0_gripper_qpos"])
        frames = np.array([observation[f"{name}_image"][::-1] for name in self._cameras], np.uint8)
        return Reading(state, frames, self._env.get_sim_state(), self._fixtures, report)
