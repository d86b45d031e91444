"""From recordings to the clips that a model asks for."""

import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vla_rl._support.errors import Unusable, check_count
from vla_rl.data import Recording, read_episodes
from vla_rl.progress._base import Model
from vla_rl.progress._sampling import evenly
from vla_rl.types import Clip, Example

MAX_FRAMES = 2000
Source = str | os.PathLike


def check_frames(frames: int | None, low: int = 2) -> None:
    if frames is not None:
        check_count("frames", frames, low, MAX_FRAMES)


class Episodes:
    """A source of recordings, with what the user said of it. `instruction` replaces the recordings' own."""

    def __init__(
        self,
        data: Source,
        instruction: str | None = None,
        cameras: Sequence[str] | str | None = None,
        examples: Source | None = None,
        seed: int = 0,
        main_only: bool = False,
    ) -> None:
        check_count("seed", seed, 0, 2**32 - 1)
        self.recordings, self.seed, self._main_only = read_episodes(data), seed, main_only
        self._instruction = " ".join((instruction or "").split())
        self._cameras = [str(name) for name in ([cameras] if isinstance(cameras, str) else cameras or ())]
        self._examples = read_episodes(examples) if examples else None

    @functools.cached_property
    def _pools(self) -> tuple[list[Recording], dict[str, list[Recording]]]:
        """All examples, and each task's. Found late, since an outcome may have to be fetched from the hub."""
        pool = [recording for recording in self._examples or self.recordings if recording.success is not False]
        by_task = defaultdict(list)
        for recording in pool:
            by_task[self.text(recording).casefold()].append(recording)
        return pool, by_task

    def instruction(self, recording: Recording) -> str:
        """Raises `Unusable` if the episode cannot be scored at all."""
        if recording.length < 2:
            raise Unusable(f"{recording.name} has only one frame, so it shows no progress.")
        if not (text := self.text(recording)):
            raise Unusable(f"{recording.name} has a blank instruction. Give instruction=TEXT, or add it to the data.")
        return text

    def cameras(self, recording: Recording, model: Model) -> list[str]:
        found = self._cameras or model.choose_cameras(recording.cameras)
        if not found:
            raise Unusable(f"{recording.name} has no camera.")
        return list(found[: 1 if self._main_only else model.views])

    def read(self, recording: Recording, frames: np.ndarray, model: Model, size: int | None = None) -> Clip:
        size = model.image_size or size
        views = {camera: recording.frames(camera, frames, size) for camera in self.cameras(recording, model)}
        return Clip(views, truth=_truth(recording, frames))

    def clip(self, index: int, frames: np.ndarray, model: Model, size: int | None = None) -> Clip:
        """With examples, which are drawn with the seed and the episode's number, as OpenGVL draws them."""
        recording, seed = self.recordings[index], self.seed + index
        examples = self.examples(self.instruction(recording), model, seed, size, recording)
        return replace(self.read(recording, frames, model, size), examples=examples, seed=seed)

    def examples(
        self, instruction: str, model: Model, seed: int, size: int | None = None, scored: Recording | None = None
    ) -> tuple[Example, ...]:
        if not model.shots:
            return ()
        pool, by_task = self._pools
        one_task_given = self._examples and len(by_task) == 1  # it need not be worded as the episodes are
        if not (model.examples_of_any_task or one_task_given):
            pool = by_task.get(instruction.casefold(), [])
        found: list[Example] = []
        for other in (pool[index] for index in np.random.default_rng(seed).permutation(len(pool))):
            if other is scored:
                continue
            try:
                frames = evenly(other.length, model.example_frames)
                if len(frames) > 1:
                    clip = self.read(other, frames, model, size)
                    found.append(Example(clip, self.text(other) or instruction, frames / frames[-1]))
            except Unusable:
                continue
            if len(found) == model.shots:
                break
        return tuple(found)

    def text(self, recording: Recording) -> str:
        return self._instruction or recording.instruction


def _truth(recording: Recording, frames: np.ndarray) -> np.ndarray | None:
    """Only our own data sets have it; another's column of that name may be anybody's estimate."""
    if not (recording._conventions and recording._conventions.scene) or (truth := recording.column("progress")) is None:
        return None
    truth = truth.reshape(-1).astype(np.float64)
    truth[-1] = 1.0 if recording.success else truth[-1]  # the last frame is taken just before the step that succeeds
    return truth[frames]
