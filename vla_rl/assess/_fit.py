"""`progress fit`: train a pairwise progress model on one demonstration or thousands."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from vla_rl._nn.devices import describe_placement, placement_in_words
from vla_rl._output.report import Report
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._output.tracking import Tracker
from vla_rl._settings.assess import FitSettings
from vla_rl._settings.data import Data
from vla_rl._settings.fields import PathLike, checked
from vla_rl._support.console import progress, say
from vla_rl._support.errors import Unusable, UserError
from vla_rl.progress import (
    ClipReader,
    Judge,
    PairwiseCritic,
    PairwiseTrainer,
    TrainingClip,
    even_frames,
    progress_labels,
)

if TYPE_CHECKING:
    from vla_rl.data import Recording

_MAX_CAMERAS = 3
_MIN_IMAGE_SIZE = 32
_MAX_IMAGE_SIZE = 112
_MAX_VLM_IMAGE_SIZE = 256
_FRAMES_READ = 96  # of each episode
_MIN_CLIPS = 64  # a smaller data set gives several augmented clips for each episode
_STEPS_PER_CLIP = 6.25  # in batches of eight, each clip is then drawn about 50 times
_MIN_STEPS = 600
_FEW_SHOT_BELOW = 5  # successes for each instruction
_POOL_BYTES = 1e9  # prepared frames held at once; a larger data set goes through in turns
_LOG_EVERY = 25
_MAX_WARNINGS = 10
_SHOWN_EPISODES = 3
_SHOWN_FRAMES = 48
_SHOWN_VLM_FRAMES = 8


@checked(FitSettings)
def fit(
    data: Data,
    out: PathLike,
    *,
    instruction: str | None = FitSettings.instruction,
    cameras: Sequence[str] | None = FitSettings.cameras,
    orientation: str | None = FitSettings.orientation,
    labels: str = FitSettings.labels,
    encoder: str = FitSettings.encoder,
    image_size: int | None = FitSettings.image_size,
    vlm: str | None = FitSettings.vlm,
    steps: int | None = FitSettings.steps,
    seed: int = FitSettings.seed,
    device: str = FitSettings.device,
) -> dict[str, Any]:
    """Write a `PairwiseCritic` to `out`/checkpoint, and return the result.

    An episode without an outcome is taken to succeed.
    """
    out = Path(out)
    check_unused(out, CONFIG)
    dataset = _Dataset(ClipReader(data, instruction, cameras, seed=seed, orientation=orientation), labels)
    clips = dataset.clips_per_episode * len(dataset.recordings)
    steps = steps or max(int(clips * _STEPS_PER_CLIP), _MIN_STEPS)
    largest_size = _MAX_VLM_IMAGE_SIZE if vlm else _MAX_IMAGE_SIZE
    conventions = dataset.recordings[0].conventions

    rng = np.random.default_rng(seed)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = PairwiseCritic(
            dataset.cameras,
            dataset.instructions,
            image_size=image_size or min(max(dataset.frame_size, _MIN_IMAGE_SIZE), largest_size),
            encoder=None if vlm else _portable_name(encoder),
            vlm=_portable_name(vlm) if vlm else None,
            few_shot=len(dataset.successes()) < _FEW_SHOT_BELOW * len(dataset.instructions),
            device=device,
        )
        model.trained_on = conventions.scene if conventions else {}
        placement = describe_placement(model.network)
        assert placement
        say(f"Fitting on {placement_in_words(placement)}.")
        metrics = _train(model, dataset, steps, rng, out)

    used = dataset.usable()
    failures = len(used) - len(dataset.successes())
    result: dict[str, Any] = {"episodes": len(used), "failures": failures, "steps": steps, "cameras": dataset.cameras}
    report = Report("Fitting a progress model")
    report.table(list(result), [list(result.values())])
    report.curves(metrics, {"Loss": ["loss"]}, x="step")
    _show_fitted_episodes(report, model, dataset, _SHOWN_VLM_FRAMES if vlm else _SHOWN_FRAMES)
    report.write(out)
    for problem in list(dataset.problems.values())[:_MAX_WARNINGS]:
        say(f"Warning: {problem}")
    say(f"Fitted on {len(used)} of {len(dataset.reader.recordings)} episodes, into {out / 'checkpoint'}.")
    problems = [{"name": name, "problem": problem} for name, problem in dataset.problems.items()]
    result["loss"] = metrics[-1]["loss"]
    result["problems"] = problems
    result["device"] = describe_placement(model.network)
    return write_result(out, "progress fit", result)


class _Dataset:
    """The episodes to fit on. Its cameras and frame size are those of the first that can be read."""

    def __init__(self, reader: ClipReader, labels: str) -> None:
        self.reader = reader
        self.labels = labels
        self.recordings: list[Recording] = []  # some may yet prove unreadable
        self.problems: dict[str, str] = {}  # by the episode's name
        self.cameras: list[str] = []
        self.frame_size = 0
        for recording in reader.recordings:
            try:
                reader.check(recording)
                if not self.cameras:
                    self._take_layout_from(recording)
            except Unusable as error:
                self.problems[recording.name] = str(error)
            else:
                self.recordings.append(recording)
        self.check_has_success()
        self.instructions = list(dict.fromkeys(reader.instruction(recording) for recording in self.recordings))
        self.clips_per_episode = math.ceil(_MIN_CLIPS / len(self.recordings))

    def usable(self) -> list[Recording]:
        """Return the episodes that have shown no problem so far."""
        return [recording for recording in self.recordings if recording.name not in self.problems]

    def successes(self) -> list[Recording]:
        """Return the usable episodes that are not labelled as failures."""
        return [recording for recording in self.usable() if recording.success is not False]

    def check_has_success(self) -> None:
        """Refuse data without a usable success."""
        if not self.successes():
            cause = next(iter(self.problems.values()), "Every episode is labelled a failure; add one that succeeds.")
            raise UserError(f"There is no successful episode to fit on. {cause}")

    def shuffled_clips(
        self, judge: Judge, trainer: PairwiseTrainer, rng: np.random.Generator
    ) -> Iterator[list[TrainingClip]]:
        """Yield the training clips of each episode, in random order. An unreadable episode has none."""
        for index in rng.permutation(len(self.recordings)):
            recording = self.recordings[index]
            frames = even_frames(recording.length, _FRAMES_READ)
            try:
                episode = self.reader.read(recording, frames, judge)
                labels = progress_labels(recording, episode, frames, self.labels)
            except Unusable as error:
                self.problems[recording.name] = str(error)
                yield []
                continue
            instruction = self.reader.instruction(recording)
            success = recording.success is not False
            yield [
                trainer.make_clip(episode, instruction, labels, success, recording.weight)
                for _ in range(self.clips_per_episode)
            ]

    def _take_layout_from(self, recording: Recording) -> None:
        cameras = self.reader.named_cameras or recording.cameras
        first_frame = self.reader.read_cameras(recording, cameras[:_MAX_CAMERAS], np.zeros(1, int), size=None)
        self.cameras = list(first_frame.views)
        self.frame_size = max(first_frame.frames.shape[1:3])


def _train(
    model: PairwiseCritic, dataset: _Dataset, steps: int, rng: np.random.Generator, out: Path
) -> list[dict[str, Any]]:
    """Each pool of clips gets its share of the steps. What has been learned is saved, after Ctrl-C too."""
    trainer = PairwiseTrainer(model, dataset.instructions, steps, rng)
    episodes = len(dataset.recordings)
    pool: list[TrainingClip] = []
    losses: list[float] = []
    with closing(Tracker(out)) as tracker, progress("Fitting", steps + episodes) as advance:
        try:
            for episodes_read, clips in enumerate(dataset.shuffled_clips(Judge(model), trainer, rng), start=1):
                pool += clips
                advance("reading")
                has_room = sum(clip.nbytes for clip in pool) < _POOL_BYTES
                if not pool or (has_room and episodes_read < episodes):
                    continue
                steps_due = math.ceil(steps * episodes_read / episodes)
                for loss in trainer.train(pool, steps_due - len(losses)):
                    losses.append(loss)
                    advance(f"loss {loss:.3f}")
                    if len(losses) % _LOG_EVERY == 0 or len(losses) in (1, steps):
                        tracker.log({"loss": float(np.mean(losses[-_LOG_EVERY:]))}, len(losses))
                pool = []
        except torch.OutOfMemoryError:
            raise UserError("Fitting ran out of GPU memory. Lower image_size, or give fewer cameras.") from None
        finally:
            if losses:
                model.save(out / "checkpoint")
    dataset.check_has_success()
    return tracker.rows


def _show_fitted_episodes(report: Report, model: PairwiseCritic, dataset: _Dataset, frame_count: int) -> None:
    report.heading("Episodes that it was fitted on")
    for recording in dataset.successes()[:_SHOWN_EPISODES]:
        frames = even_frames(recording.length, frame_count)
        clip = dataset.reader.read(recording, frames, Judge(model))
        instruction = dataset.reader.instruction(recording)
        curves = {
            "model": model.progress(clip, instruction),
            "labels": progress_labels(recording, clip, frames, dataset.labels),
        }
        report.clip(clip.frames, curves, f"{recording.name}: {instruction}")


def _portable_name(name: str) -> str:
    """A hub id, or a folder's absolute path: the checkpoint will be loaded from elsewhere."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name
