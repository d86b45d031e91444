"""Models that look at no pixel. Two show what a metric gives away for nothing, and one what is possible."""

import numpy as np

from vla_rl._support.errors import Unusable
from vla_rl.progress._base import BaseProgressModel
from vla_rl.types import Clip

_VIDEO_SIZE = 128  # their frames serve only the report's videos


class FrameCounter(BaseProgressModel):
    """A baseline whose progress is the frame's place in the clip."""

    image_size = _VIDEO_SIZE

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return equal steps from 0 to 1."""
        return np.linspace(0, 1, len(clip))


class Constant(BaseProgressModel):
    """A baseline whose progress never changes."""

    image_size = _VIDEO_SIZE

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return 0.5 for every frame."""
        return np.full(len(clip), 0.5)


class Truth(BaseProgressModel):
    """The simulator's own progress, as a progress model."""

    image_size = _VIDEO_SIZE

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return the progress that the simulator recorded."""
        if clip.truth is None:
            raise Unusable("Its true progress is not known. Only episodes from the simulator have it.")
        return clip.truth

    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """Return 1 if the final progress is 1, and otherwise 0."""
        return float(progress[-1] >= 1)
