"""From recordings to the clips that a progress model asks for."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from vla_rl._settings.data import Data
from vla_rl._settings.fields import PathLike
from vla_rl._support.console import say
from vla_rl._support.errors import Unusable
from vla_rl.progress._judge import Judge
from vla_rl.progress._sampling import even_frames
from vla_rl.types import Clip, Example

if TYPE_CHECKING:
    from vla_rl.data import Recording


class ClipReader:
    """Reads clips and example episodes from the recordings in `data`.

    `instruction` is for the recordings that have none. If all have one, it can only be meant to replace theirs.
    `cameras` replaces the model's choice. With `main_only`, a clip has one camera. Examples come from `examples`, or
    else from `data`. `orientation` says how the stored frames look, and clips are turned upright. It does not apply to
    those `examples` that record their own conventions.
    """

    def __init__(
        self,
        data: Data,
        instruction: str | None = None,
        cameras: Sequence[str] | str | None = None,
        examples: PathLike | None = None,
        seed: int = 0,
        orientation: str | None = None,
        main_only: bool = False,
    ) -> None:
        from vla_rl.data import FLIPS, check_orientation, read_episodes  # slow, and a model may only score

        if isinstance(cameras, str):
            cameras = [cameras]
        self.recordings = read_episodes(data)
        check_orientation(self.recordings, orientation)
        self.named_cameras = [str(name) for name in cameras or ()]
        self.seed = seed
        self._instruction = " ".join((instruction or "").split())
        self._replaces_instructions = bool(self._instruction) and not self._has_blanks()
        if self._replaces_instructions:
            say("Every episode has an instruction of its own, so instruction= replaces them all.")
        self._given_examples = read_episodes(examples) if examples else None
        self._flips = FLIPS[orientation or "upright"]
        self._main_only = main_only

    def instruction(self, recording: Recording) -> str:
        """Return the instruction for a recording, which may be blank."""
        if self._replaces_instructions:
            return self._instruction
        return recording.instruction or self._instruction

    def check(self, recording: Recording) -> None:
        """Raise `Unusable` if no model could score the recording."""
        if recording.length < 2:
            raise Unusable(f"{recording.name} has only one frame, so it shows no progress.")
        if not self.instruction(recording):
            raise Unusable(f"{recording.name} has a blank instruction. Give instruction=TEXT, or add it to the data.")

    def read_cameras(self, recording: Recording, cameras: Sequence[str], frames: np.ndarray, size: int | None) -> Clip:
        """Return these frames of these cameras, stretched to a square of `size` unless that is None."""
        if not cameras:
            raise Unusable(f"{recording.name} has no camera.")
        views = {camera: recording.frames(camera, frames, size) for camera in cameras}
        if self._flips and not self._is_upright_example(recording):
            views = {camera: np.flip(pixels, self._flips).copy() for camera, pixels in views.items()}
        return Clip(views, truth=_true_progress(recording, frames))

    def read(self, recording: Recording, frames: np.ndarray, judge: Judge, default_size: int | None = None) -> Clip:
        """Return these frames, from the cameras and at the size that the model wants."""
        cameras = self.named_cameras or judge.choose_cameras(recording.cameras)
        max_cameras = 1 if self._main_only else judge.views
        return self.read_cameras(recording, cameras[:max_cameras], frames, judge.image_size or default_size)

    def read_with_examples(self, index: int, frames: np.ndarray, judge: Judge, default_size: int | None = None) -> Clip:
        """Return these frames of recording `index`, with the examples that the model wants."""
        recording = self.recordings[index]
        seed = self.seed + index  # as OpenGVL draws its examples
        examples = self.examples(self.instruction(recording), judge, seed, default_size, exclude=recording)
        clip = self.read(recording, frames, judge, default_size)
        return replace(clip, examples=examples, seed=seed)

    def examples(
        self,
        instruction: str,
        judge: Judge,
        seed: int,
        default_size: int | None = None,
        exclude: Recording | None = None,
    ) -> tuple[Example, ...]:
        """Return as many successful episodes as the model wants, drawn at random, or all that can be read."""
        if not judge.shots:
            return ()
        candidates = self._candidates(instruction, judge)
        found: list[Example] = []
        for index in np.random.default_rng(seed).permutation(len(candidates)):
            recording = candidates[index]
            if recording is exclude:
                continue
            try:
                frames = even_frames(recording.length, judge.example_frames)
                if len(frames) < 2:
                    continue
                clip = self.read(recording, frames, judge, default_size)
            except Unusable:
                continue
            found.append(Example(clip, self.instruction(recording) or instruction, frames / frames[-1]))
            if len(found) == judge.shots:
                break
        return tuple(found)

    def _has_blanks(self) -> bool:
        """Return whether any episode that can be read has no instruction."""
        for recording in self.recordings:
            with suppress(Unusable):
                if not recording.instruction and recording.length:
                    return True
        return False

    def _is_upright_example(self, recording: Recording) -> bool:
        return recording.conventions is not None and recording in (self._given_examples or ())

    def _candidates(self, instruction: str, judge: Judge) -> list[Recording]:
        # Examples that the user gave for a single task need not be worded as the episodes are.
        one_task_given = self._given_examples and len(self._successes_by_task) == 1
        if judge.examples_of_any_task or one_task_given:
            return self._successes
        return self._successes_by_task.get(instruction.casefold(), [])

    @functools.cached_property
    def _successes(self) -> list[Recording]:
        """Found only when needed, since an outcome may have to be fetched from the hub."""
        return [recording for recording in self._given_examples or self.recordings if recording.success is not False]

    @functools.cached_property
    def _successes_by_task(self) -> dict[str, list[Recording]]:
        by_task = defaultdict(list)
        for recording in self._successes:
            by_task[self.instruction(recording).casefold()].append(recording)
        return by_task


def _true_progress(recording: Recording, frames: np.ndarray) -> np.ndarray | None:
    """Only our own data sets have it. Another's column of that name may be anybody's estimate."""
    if not (recording.conventions and recording.conventions.scene):
        return None
    column = recording.column("progress")
    if column is None:
        return None
    truth = column.reshape(-1).astype(np.float64)
    if recording.success:
        truth[-1] = 1.0  # the last frame is taken just before the step that succeeds
    return truth[frames]
