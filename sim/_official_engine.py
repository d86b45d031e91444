"""The referee: LIBERO itself, one process a row, behind the same interface as the fast engine."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._support.console import say
from vla_rl.sim import _goals, _libero
from vla_rl.sim._assets import ensure_assets
from vla_rl.sim._bundle import Bundle, load_bundles
from vla_rl.sim._engine import IDLE, SETTLE_STEPS, Reading, Start, arm_state
from vla_rl.sim._physics import fixture_bodies, fixture_poses, place_fixtures
from vla_rl.sim._render.opengl import Backdrop
from vla_rl.sim._render.view import CAMERAS, Look, aim_camera_and_lights
from vla_rl.sim._worker import Worker, WorkerDied
from vla_rl.sim.tasks import Task


class OfficialRow:
    """If its process dies, as OpenGL drivers make it do, a new one replays the episode so far."""

    def __init__(self, cameras: tuple[str, ...], size: int) -> None:
        self._arguments = (ensure_assets(), cameras, size)
        self._worker: Worker | None = None
        self._episode: list[tuple] = []

    def reset(self, bundle: Bundle, start: Start) -> Reading:
        self._episode = []
        return self._call("reset", bundle.task, start)

    def step(self, actions: np.ndarray) -> Reading:
        return self._call("step", actions)

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def _call(self, *call: Any) -> Reading:
        self._episode.append(call)
        if self._worker:
            try:
                return self._worker.call(*call)
            except WorkerDied:
                say("A LIBERO process died. Replaying its episode in a new one.")
                self.close()
        self._worker = Worker(f"{__name__}:Referee", *self._arguments)
        return [self._worker.call(*earlier) for earlier in self._episode][-1]


class Referee:
    """Runs in the row's process. It changes nothing of LIBERO, except that it skips the frames that nobody sees."""

    def __init__(self, assets: Path, cameras: tuple[str, ...], size: int) -> None:
        _libero.import_libero(assets, opengl=bool(cameras))
        self._cameras, self._size = tuple(CAMERAS[name] for name in cameras), size
        self._env: Any = None
        self._stream: tuple[Task, int | None] | None = None  # the task and seed that the environment was made for
        self._resets = 0

    def reset(self, task: Task, start: Start) -> Reading:
        bundle = load_bundles([task])[0]
        # The start's state overwrites all that a reset draws, except for fixtures. Without any, one reset will do.
        self._reset_to(task, *(start.official if start.official and len(start.layout.fixtures) else (None, None)))
        env = self._env
        model, self._data = env.sim.model._model, env.sim.data._data
        bodies = fixture_bodies(bundle.meta)
        if not start.official:
            place_fixtures(model, bodies, start.layout.fixtures)
        if self._cameras and start.look != Look():
            aim_camera_and_lights(model, bundle.model, start.look)
            Backdrop(bundle, model, env.sim._render_context_offscreen.con).show(start.look.patterns)
        self._fixtures = fixture_poses(model, bodies)
        self._gate_cameras()
        env.set_init_state(np.r_[0.0, start.layout.qpos, np.zeros(model.nv)])
        for step in range(SETTLE_STEPS):
            self._drawing = step == SETTLE_STEPS - 1
            observation = env.step(IDLE)[0]
        self._judge = _goals.Judge(bundle.meta, model, self._data)
        self._memory, report = self._judge.new_memory(), np.zeros(_goals.REPORT_SIZE)
        self._judge(self._memory, report)
        report[_goals.COST] = 0
        self._last = replace(self._read(observation, report), diverged=self._diverged())
        return self._last

    def step(self, actions: np.ndarray) -> Reading:
        report, disputed = np.zeros(_goals.REPORT_SIZE), 0
        for steps, action in enumerate(actions, 1):
            self._drawing = steps == len(actions)
            self._env.env.timestep = 0  # the step limit is the caller's, not robosuite's 1000
            observation, _, success, _ = self._env.step(action)
            if self._diverged():
                return replace(self._last, steps=steps, diverged=True)
            disputed += self._judge(self._memory, report) != success
            if success:
                break
        if not self._drawing:
            observation |= {
                f"{name}_image": self._env.sim.render(self._size, self._size, camera_name=name)
                for name in self._cameras
            }
        self._last = replace(self._read(observation, report), steps=steps, success=bool(success), disputed=disputed)
        return self._last

    def _reset_to(self, task: Task, seed: int | None, draw: int | None) -> None:
        """Leave the environment as `seed(seed)` and `draw + 1` resets leave a new one. Without a seed, just reset."""
        reusable = self._stream and self._stream[0] == task
        if not reusable or (draw is not None and (self._stream != (task, seed) or draw < self._resets)):
            if self._env:
                self._env.close()
            self._env = _libero.make_env(task, self._cameras, self._size)
            self._env.seed(seed)
            self._resets = 0
        self._stream = (task, seed)
        for _ in range(1 if draw is None else draw + 1 - self._resets):
            self._env.env.reset() if task.bddl else self._env.reset()  # the wrapper's would swallow errors for ever
            self._resets += 1

    def _gate_cameras(self) -> None:
        self._drawing = False

        def gated(draw: Any, old: np.ndarray) -> Any:
            return functools.wraps(draw)(lambda cache: draw(cache) if self._drawing else old)

        for name in self._cameras:
            camera = self._env.env._observables[f"{name}_image"]
            camera._sensor = gated(camera._sensor, camera.obs)

    def _diverged(self) -> bool:
        """MuJoCo answers a bad position, velocity or acceleration by resetting itself and counting a warning."""
        return bool(self._data.warning.number[3:6].any())

    def _read(self, observation: dict[str, np.ndarray], report: np.ndarray) -> Reading:
        quat = np.roll(observation["robot0_eef_quat"], 1)
        state = arm_state(observation["robot0_eef_pos"], quat, observation["robot0_gripper_qpos"])
        frames = np.array([observation[f"{name}_image"][::-1] for name in self._cameras], np.uint8)
        return Reading(state, frames, self._env.get_sim_state(), self._fixtures, report)
