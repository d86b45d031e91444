"""What the built-in progress models share, and the defaults that stand for what a user's own model leaves out."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from vla_rl.types import Clip


class Model:
    """A `ProgressModel`. `progress` raises `Unusable` for a clip that it cannot score at all."""

    max_frames: int = 64  # in a clip, its first included, unless the user says otherwise
    image_size: int | None = None  # frames are stretched to this square as they are read; None keeps them whole
    views: int = 1  # cameras that it can use; it is given at most so many, and must make do with one
    cameras: tuple[str, ...] = ()  # those that it was fitted on, which it gets where an episode has them
    shots: int = 0  # examples that it wants in `Clip.examples`
    example_frames: int = 15  # in each of them
    examples_of_any_task: bool = False
    concurrency: int = 1  # clips that it may be given at once, from as many threads

    @property
    def usage(self) -> Counter[str]:
        """Running totals of queries, cached, unparsed, prompt_tokens and completion_tokens."""
        return Counter()

    def choose_cameras(self, offered: Sequence[str]) -> list[str]:
        """Those that it was fitted on, or else the first that it can use."""
        fitted = [name for name in self.cameras if name in offered]
        return fitted or list(offered[: 1 if self.cameras else self.views])

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        raise NotImplementedError

    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """How sure the model is that the clip ends with the task done: 0 to 1, and above 0.5 for yes.

        `progress` is what it answered for this clip.
        """
        return float(np.clip(1 - 2.5 * (1 - progress[-1]), 0, 1))  # so that yes begins at a progress of 0.8
