"""LIBERO with a stopwatch, for the benchmarks."""

import os
import time
from pathlib import Path

import numpy as np

from vla_rl.sim._official.row import OfficialSimulator
from vla_rl.sim._scenes.starts import Start


class TimedOfficial(OfficialSimulator):
    """Times LIBERO's own calls, without our goal check, in CPU seconds of the whole process."""

    def __init__(self, assets: Path, cameras: tuple[str, ...], size: int) -> None:
        os.environ["LP_NUM_THREADS"] = "0"  # software OpenGL draws on the calling thread
        super().__init__(assets, cameras, size, fork=None)

    def time_reset(self, start: Start) -> float:
        """Return the seconds that going to `start` takes."""
        began = time.process_time()
        self.reset(start)
        return time.process_time() - began

    def time_steps(self, actions: np.ndarray, draw_every_step: bool) -> float:
        """Return the seconds that actions [H, 7] take. The last step always draws."""
        began = time.process_time()
        for step, action in enumerate(actions, 1):
            self._drawing = draw_every_step or step == len(actions)
            self._env.step(action)
        return time.process_time() - began

    def time_frames(self) -> float:
        """Return the seconds that one frame from each camera takes."""
        began = time.process_time()
        for camera in self._cameras:
            self._env.sim.render(self._size, self._size, camera_name=camera)
        return time.process_time() - began

    def opengl_device(self) -> str:
        """Return the name of what draws the frames."""
        from OpenGL import GL

        return str(GL.glGetString(GL.GL_RENDERER).decode())
