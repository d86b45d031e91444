"""The parts of the benchmark that run in processes of their own."""

import os
import resource
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vla_rl.sim._engine import Start
from vla_rl.sim._official_engine import Referee
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.tasks import Task


class TimedOfficial(Referee):
    """LIBERO's bare `step`, in CPU seconds of the whole process."""

    def __init__(self, assets: Path, cameras: tuple[str, ...], size: int) -> None:
        os.environ["LP_NUM_THREADS"] = "0"  # software OpenGL draws on the calling thread
        super().__init__(assets, cameras, size)

    def time_reset(self, task: Task, start: Start) -> float:
        began = time.process_time()
        self.reset(task, start)
        return time.process_time() - began

    def time_steps(self, actions: np.ndarray, draw_every_step: bool) -> float:
        began = time.process_time()
        for step, action in enumerate(actions, 1):
            self._drawing = draw_every_step or step == len(actions)
            self._env.step(action)
        return time.process_time() - began

    def time_frames(self) -> float:
        began = time.process_time()
        for camera in self._cameras:
            self._env.sim.render(self._size, self._size, camera_name=camera)
        return time.process_time() - began

    def opengl_device(self) -> str:
        from OpenGL import GL

        return str(GL.glGetString(GL.GL_RENDERER).decode())


class TimedBatch:
    """A batch with two 256 px cameras. Row r repeats row r % 8, so any batch size does the same work for each row."""

    def __init__(self, tasks: Sequence[str], rows: int, threads: int) -> None:
        self._env = LiberoEnv(rows, tasks, threads=threads)
        self._rows = np.arange(rows)
        self._actions = np.random.default_rng(0).uniform(-0.5, 0.5, (8, 8, 7))[self._rows % 8]

    def reset(self, tasks: int) -> None:
        self._env.reset(options={"task": self._rows % tasks, "placement": self._rows % 8})

    def time_chunks(self, chunks: int) -> tuple[float, float]:
        """Wall and CPU seconds for each row and chunk."""
        wall, cpu = time.perf_counter(), time.process_time()
        for _ in range(chunks):
            self._kept = self._env.step(self._actions)  # as a caller would keep it
        count = chunks * len(self._rows)
        return (time.perf_counter() - wall) / count, (time.process_time() - cpu) / count

    def peak_bytes(self) -> int:
        status = Path("/proc/self/status")
        if status.exists():  # Linux's getrusage would count the parent's memory before the fork
            return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
