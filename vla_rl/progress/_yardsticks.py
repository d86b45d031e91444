"""Models that look at no pixel. Two show what a metric gives away for nothing, and one what is possible."""

import numpy as np

from vla_rl._support.errors import Unusable
from vla_rl.progress._base import Model
from vla_rl.types import Clip


class FrameCounter(Model):
    image_size = 128  # for the report's videos

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        return np.linspace(0, 1, len(clip))


class Constant(Model):
    image_size = 128

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        return np.full(len(clip), 0.5)


class Truth(Model):
    """The simulator's own progress."""

    image_size = 128

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        if clip.truth is None:
            raise Unusable("Its true progress is not known. Only episodes from the simulator have it.")
        return clip.truth

    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        return float(progress[-1] >= 1)
