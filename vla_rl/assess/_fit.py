"""`progress fit`: train a pairwise progress model on one demonstration or thousands."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from vla_rl._nn.devices import describe_placement, placement_in_words
from vla_rl._nn.snapshots import Snapshots
from vla_rl._output.journal import Journal, long_run
from vla_rl._output.report import Report
from vla_rl._output.tracking import Tracker
from vla_rl._settings.assess import FitSettings
from vla_rl._settings.data import Data
from vla_rl._settings.fields import PathLike, checked
from vla_rl._support.console import progress, say
from vla_rl._support.errors import Unusable, UserError
from vla_rl.assess._answers import check_same_data
from vla_rl.assess._held_out import describe_held_out, hold_out, score_held_out
from vla_rl.progress import (
    ClipReader,
    FittedEpisodes,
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
    align: bool | None = FitSettings.align,
    held_out: float = FitSettings.held_out,
    seed: int = FitSettings.seed,
    device: str = FitSettings.device,
    resume: bool = FitSettings.resume,
) -> dict[str, Any]:
    """Write a `PairwiseCritic` to `out`/checkpoint, and return the result.

    An episode without an outcome is taken to succeed. The share `held_out` is scored, and not fitted on.
    With `resume`, a run in `out` goes on.
    """
    read_as = {"instruction": instruction, "cameras": cameras, "orientation": orientation, "seed": seed}
    with long_run(Path(out), "progress fit", resume, **read_as) as journal:
        journal.check_same(labels=labels, image_size=image_size, steps=steps, held_out=held_out)
        finished = journal.result()
        if finished:
            return finished
        dataset = _Dataset(ClipReader(data, instruction, cameras, seed=seed, orientation=orientation), labels, held_out)
        check_same_data(journal, dataset.reader)
        settings = FitSettings(encoder=encoder, image_size=image_size, vlm=vlm, steps=steps, seed=seed, device=device)
        return _fit(dataset, settings, _aligns(dataset, settings, align), journal)


def _aligns(dataset: _Dataset, settings: FitSettings, asked: bool | None) -> bool:
    possible = len(dataset.instructions) == 1 and len(dataset.successes()) < _FEW_SHOT_BELOW
    if asked and not possible:
        raise UserError(f"align=true takes fewer than {_FEW_SHOT_BELOW} successes, of one task. Leave it out.")
    if asked is not None:
        return asked
    conventions = dataset.recordings[0].conventions
    is_simulated = bool(conventions and conventions.scene)
    has_own_reader = bool(settings.vlm) or settings.encoder != FitSettings.encoder
    has_failures = len(dataset.successes()) < len(dataset.usable())
    return possible and not (is_simulated or has_own_reader or has_failures)


def _align(model: PairwiseCritic, dataset: _Dataset) -> None:
    examples = model.start_aligning()
    for recording in dataset.successes():
        frames = even_frames(recording.length, model.max_frames)
        clip = dataset.reader.read(recording, frames, Judge(model))
        if 0 in model.numbered_views(clip):
            examples.add(model.numbered_views(clip)[0], progress_labels(recording, clip, frames, dataset.labels))


def _fit(dataset: _Dataset, settings: FitSettings, aligns: bool, journal: Journal) -> dict[str, Any]:
    from vla_rl.data import scene_of

    out = journal.out
    vlm = settings.vlm
    clips = dataset.clips_per_episode * len(dataset.recordings)
    steps = settings.steps or max(int(clips * _STEPS_PER_CLIP), _MIN_STEPS)
    largest_size = _MAX_VLM_IMAGE_SIZE if vlm else _MAX_IMAGE_SIZE

    rng = np.random.default_rng(settings.seed)
    with torch.random.fork_rng([]):
        torch.manual_seed(settings.seed)
        model = PairwiseCritic(
            dataset.cameras,
            dataset.instructions,
            image_size=settings.image_size or min(max(dataset.frame_size, _MIN_IMAGE_SIZE), largest_size),
            encoder=None if vlm else _portable_name(settings.encoder),
            vlm=_portable_name(vlm) if vlm else None,
            few_shot=len(dataset.successes()) < _FEW_SHOT_BELOW * len(dataset.instructions),
            device=settings.device,
        )
        model.trained_on = scene_of(dataset.recordings[0], dataset.recordings)
        placement = describe_placement(model.network)
        assert placement
        say(f"Fitting on {placement_in_words(placement)}.")
        model.fitted_episodes = FittedEpisodes(*journal.remember("fitted", lambda: _remembered(dataset.recordings)))
        metrics = _Training(model, dataset, steps, rng, journal).run()
        if aligns:
            _align(model, dataset)
            model.save(out / "checkpoint")

    used = dataset.usable()
    frame_count = _SHOWN_VLM_FRAMES if vlm else min(_SHOWN_FRAMES, model.max_frames)
    failures = len(used) - len(dataset.successes())
    result: dict[str, Any] = {"episodes": len(used), "failures": failures, "steps": steps, "cameras": dataset.cameras}
    counts = dict(result)
    result["held_out"] = score_held_out(Judge(model), dataset.reader, dataset.held_out, frame_count)

    def write_report() -> None:
        report = Report("Fitting a progress model")
        report.table(list(counts), [list(counts.values())])
        report.paragraph(describe_held_out(result["held_out"]))
        report.curves(metrics, {"Loss": ["loss"]}, x="step")
        _show_fitted_episodes(report, model, dataset, frame_count)
        report.write(out)

    for problem in list(dataset.problems.values())[:_MAX_WARNINGS]:
        say(f"Warning: {problem}")
    say(f"Fitted on {len(used)} of {len(dataset.reader.recordings)} episodes, into {out / 'checkpoint'}.")
    say(describe_held_out(result["held_out"]))
    problems = [{"name": name, "problem": problem} for name, problem in dataset.problems.items()]
    result["loss"] = metrics[-1]["loss"]
    result["aligned"] = aligns
    result["problems"] = problems
    result["device"] = describe_placement(model.network)
    return journal.finish(result, write_report)


def _remembered(recordings: list[Recording]) -> FittedEpisodes:
    with progress("Noting the episodes", len(recordings)) as advance:
        return FittedEpisodes.of(recordings, advance)


class _Dataset:
    """The episodes to fit on. Its cameras and frame size are those of the first that can be read."""

    def __init__(self, reader: ClipReader, labels: str, held_out: float) -> None:
        self.reader = reader
        self.labels = labels
        self.recordings: list[Recording] = []  # some may yet prove unreadable
        self.problems: dict[str, str] = {}  # by the episode's name
        self.cameras: list[str] = []
        self.frame_size = 0
        for recording in reader.recordings:
            try:
                reader.check(recording)
                if labels == "truth" and not (recording.conventions and recording.conventions.scene):
                    raise Unusable(f"{recording.name} holds no true progress. Leave out labels=truth.")
                if not self.cameras:
                    self._take_layout_from(recording)
            except Unusable as error:
                self.problems[recording.name] = str(error)
            else:
                self.recordings.append(recording)
        self.check_has_success()
        self.held_out = hold_out(reader, self.recordings, held_out)
        names = {recording.name for recording in self.held_out}
        self.recordings = [recording for recording in self.recordings if recording.name not in names]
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

    def clips(self, index: int, judge: Judge, trainer: PairwiseTrainer) -> list[TrainingClip]:
        """Return the training clips of one episode. An unreadable episode has none."""
        recording = self.recordings[index]
        frames = even_frames(recording.length, _FRAMES_READ)
        try:
            episode = self.reader.read(recording, frames, judge)
            labels = progress_labels(recording, episode, frames, self.labels)
        except Unusable as error:
            self.problems[recording.name] = str(error)
            return []
        instruction = self.reader.instruction(recording)
        success = recording.success is not False
        return [
            trainer.make_clip(episode, instruction, labels, success, recording.weight)
            for _ in range(self.clips_per_episode)
        ]

    def _take_layout_from(self, recording: Recording) -> None:
        cameras = self.reader.named_cameras or recording.cameras
        first_frame = self.reader.read_cameras(recording, cameras[:_MAX_CAMERAS], np.zeros(1, int), size=None)
        self.cameras = list(first_frame.views)
        self.frame_size = max(first_frame.frames.shape[1:3])


class _Pool(NamedTuple):
    clips: list[TrainingClip]
    end: int  # the episodes read so far
    origin: dict[str, Any]  # its `first` episode and the state of the `rng` there, from which it can be read again


class _Training:
    """Reads the episodes in random order, a pool at a time, and gives each pool its share of the steps."""

    def __init__(
        self, model: PairwiseCritic, dataset: _Dataset, steps: int, rng: np.random.Generator, journal: Journal
    ) -> None:
        self._model = model
        self._dataset = dataset
        self._steps = steps
        self._rng = rng
        self._out = journal.out
        self._trainer = PairwiseTrainer(model, dataset.instructions, steps, rng, dataset.labels == "truth")
        self._order = rng.permutation(len(dataset.recordings)).tolist()
        self._snapshots = Snapshots(journal, self._trainer.state)
        self._earlier = self._snapshots.restore()
        self._step: int = self._earlier.get("step", 0)
        self._losses = deque(self._earlier.get("losses", ()), maxlen=_LOG_EVERY)
        dataset.problems.update(self._earlier.get("problems", {}))

    def run(self) -> list[dict[str, Any]]:
        """Take the steps that are left, and return the metrics. What has been learned is saved, after a stop too."""
        done = self._step + self._earlier.get("pool", {"first": 0})["first"]
        with (
            closing(Tracker(self._out, rows=self._earlier.get("rows", ()))) as tracker,
            progress("Fitting", self._steps + len(self._order), done) as advance,
        ):
            partial = None
            try:
                for pool in self._pools(advance):
                    self._train_on(pool, tracker, advance)
                    pool.clips.clear()  # before the next are read
            except BaseException as error:
                partial = f"{self._step} of {self._steps} steps" if self._step < self._steps else None
                if isinstance(error, torch.OutOfMemoryError):
                    raise UserError("Fitting ran out of GPU memory. Lower image_size, or give fewer cameras.") from None
                raise
            finally:
                if self._step:
                    self._model.save(self._out / "checkpoint", partial)
        self._dataset.check_has_success()
        return tracker.rows

    def _pools(self, advance: Callable[..., None]) -> Iterator[_Pool]:
        first = 0
        if self._earlier:  # the pool that it was stopped in is read again, with the same augmentation
            after_last_step = self._rng.bit_generator.state
            self._rng.bit_generator.state = self._earlier["pool"]["rng"]
            pool = self._read_pool(self._earlier["pool"]["first"], advance)
            self._rng.bit_generator.state = after_last_step
            first = pool.end
            yield pool
        while first < len(self._order):
            pool = self._read_pool(first, advance)
            first = pool.end
            if pool.clips:
                yield pool

    def _read_pool(self, first: int, advance: Callable[..., None]) -> _Pool:
        origin = {"first": first, "rng": self._rng.bit_generator.state}
        judge = Judge(self._model)
        clips: list[TrainingClip] = []
        end = first
        while end < len(self._order) and sum(clip.nbytes for clip in clips) < _POOL_BYTES:
            clips += self._dataset.clips(self._order[end], judge, self._trainer)
            end += 1
            advance("reading")
        return _Pool(clips, end, origin)

    def _train_on(self, pool: _Pool, tracker: Tracker, advance: Callable[..., None]) -> None:
        def notes() -> dict[str, Any]:
            learned = {"step": self._step, "losses": list(self._losses), "rows": tracker.rows}
            return learned | {"pool": pool.origin, "problems": self._dataset.problems}

        steps_due = math.ceil(self._steps * pool.end / len(self._order))
        with self._snapshots.saving(notes) as after_step:
            for loss in self._trainer.train(pool.clips, steps_due - self._step):
                self._step += 1
                self._losses.append(loss)
                advance(f"loss {loss:.3f}")
                if self._step % _LOG_EVERY == 0 or self._step in (1, self._steps):
                    tracker.log({"loss": float(np.mean(self._losses))}, self._step)
                after_step()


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
