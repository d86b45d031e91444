"""The defaults of a progress model's optional members, for built-in models and users' own alike."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from vla_rl.types import Clip


class BaseProgressModel:
    """A `protocols.ProgressModel` that lacks only `progress`."""

    max_frames: int = 64  # in a clip, its first included, unless the user says otherwise
    image_size: int | None = None  # frames are stretched to this square as they are read; None keeps them whole
    views: int = 1  # cameras that it can use; it is given at most so many, and must make do with one
    cameras: tuple[str, ...] = ()  # those that it was fitted on, which it gets where an episode has them
    shots: int = 0  # examples that it wants in `Clip.examples`
    example_frames: int = 15  # in each example
    examples_of_any_task: bool = False
    concurrency: int = 1  # clips that it may be given at once, from as many threads

    @property
    def usage(self) -> Counter[str]:
        """Return running totals of `queries`, `cached`, `unparsed`, `prompt_tokens` and `completion_tokens`."""
        return Counter()

    def choose_cameras(self, offered: Sequence[str]) -> list[str]:
        """Return those of the offered cameras that the model prefers, or else the first that it can use."""
        if not self.cameras:
            return list(offered[: self.views])
        preferred = [name for name in self.cameras if name in offered]
        return preferred or list(offered[:1])

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return [T]: 0 at the start, 1 when the task is done, and NaN for a frame with no usable answer."""
        raise NotImplementedError

    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """Return how sure the model is that the clip ends with the task done: 0 to 1, and above 0.5 for yes.

        `progress` is what it answered for this clip. By default, yes begins at a final progress of 0.8.
        """
        return float(np.clip(1 - 2.5 * (1 - progress[-1]), 0, 1))
