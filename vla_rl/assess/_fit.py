"""`progress fit`: train a pairwise critic on one demonstration or thousands."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl._output.report import Report
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._output.tracking import Tracker
from vla_rl._support.console import progress, say
from vla_rl._support.errors import Unusable, UserError, check_choice, check_count
from vla_rl.data import Recording
from vla_rl.progress import PairwiseCritic
from vla_rl.progress._base import Model
from vla_rl.progress._clips import Episodes, Source
from vla_rl.progress._labels import LABELS, find_keyframes, keyframe_labels, time_labels
from vla_rl.progress._pairwise_training import Lesson, Trainer, make_lesson
from vla_rl.progress._sampling import evenly
from vla_rl.types import Clip

DEFAULT_ENCODER = "microsoft/resnet-18"
_FRAMES_READ = 96
_MIN_LESSONS, _DRAWS_A_LESSON, _MIN_STEPS = 64, 50, 600
_POOL_BYTES = 1e9  # prepared frames held at once; a larger data set goes through in turns
_MAX_CAMERAS = 3
_FEW = 5  # successes for each instruction
_IMAGE_SIZE, _VLM_IMAGE_SIZE = 112, 256
_LOG_EVERY = 25


def fit(
    data: Source,
    out: Source,
    *,
    instruction: str | None = None,
    cameras: Sequence[str] | None = None,
    labels: str = "keyframes",
    encoder: str = DEFAULT_ENCODER,
    image_size: int | None = None,
    vlm: str | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str = "auto",
) -> dict[str, Any]:
    """Write the critic to `out`/checkpoint. An episode without an outcome is taken to succeed."""
    out = Path(out)
    check_unused(out, CONFIG)
    check_choice("kind of labels", labels, LABELS)
    check_count("image_size", 32 if image_size is None else image_size, 32, 1024)
    check_count("steps", 1 if steps is None else steps)
    if vlm and encoder != DEFAULT_ENCODER:
        raise UserError("A VLM reads the frames itself. Give vlm or encoder, not both.")
    source = Episodes(data, instruction, cameras, seed=seed)
    problems: dict[str, str] = {}
    usable, names, size = _survey(source, problems)
    instructions = list(dict.fromkeys(map(source.instruction, usable)))
    copies = math.ceil(_MIN_LESSONS / len(usable))
    steps = steps or max(copies * len(usable) * _DRAWS_A_LESSON // 8, _MIN_STEPS)
    rng = np.random.default_rng(seed)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        critic = PairwiseCritic(
            names,
            instructions,
            image_size=image_size or min(max(size, 32), _VLM_IMAGE_SIZE if vlm else _IMAGE_SIZE),
            encoder=None if vlm else _findable(encoder),
            vlm=vlm and _findable(vlm),
            few_shot=sum(recording.success is not False for recording in usable) < _FEW * len(instructions),
            device=device,
        )
        critic.trained_on = usable[0]._conventions.scene if usable[0]._conventions else {}
        order = [usable[index] for index in rng.permutation(len(usable))]
        lessons = _lessons(source, order, critic, labels, copies, rng, problems)
        rows = _train(Trainer(critic, instructions, steps, rng), lessons, len(order), steps, critic, out)
    used = [recording for recording in usable if recording.name not in problems]
    successes = [recording for recording in used if recording.success is not False]
    if not successes:
        raise _nothing_to_fit(problems)

    result = {"episodes": len(used), "failures": len(used) - len(successes), "steps": steps, "cameras": names}
    report = Report("Fitting a progress critic")
    report.table(list(result), [list(result.values())])
    report.curves(rows, {"Loss": ["loss"]}, x="step")
    report.heading("Episodes that it was fitted on")
    for recording in successes[:3]:
        frames = evenly(recording.length, 8 if vlm else 48)
        clip, text = source.read(recording, frames, critic), source.instruction(recording)
        curves = {"critic": critic.progress(clip, text), "labels": _labels(recording, clip, frames, labels)}
        report.clip(clip.frames, curves, f"{recording.name}: {text}")
    report.write(out)
    for problem in list(problems.values())[:10]:
        say(f"Warning: {problem}")
    say(f"Fitted on {len(used)} of {len(source.recordings)} episodes, into {out / 'checkpoint'}.")
    listed = [{"name": name, "problem": problem} for name, problem in problems.items()]
    return write_result(out, "progress fit", result | {"loss": rows[-1]["loss"], "problems": listed})


def _train(
    trainer: Trainer, lessons: Iterator[list[Lesson]], episodes: int, steps: int, critic: PairwiseCritic, out: Path
) -> list[dict[str, Any]]:
    """Each pool of lessons gets its share of the steps. What has been learned is saved, after Ctrl-C too."""
    pool: list[Lesson] = []
    losses: list[float] = []
    with closing(Tracker(out)) as tracker, progress("Fitting", steps + episodes) as advance:
        try:
            for seen, fresh in enumerate(lessons, 1):
                pool += fresh
                advance("reading")
                if not pool or (seen < episodes and sum(lesson.nbytes for lesson in pool) < _POOL_BYTES):
                    continue
                for loss in trainer.train(pool, math.ceil(steps * seen / episodes) - len(losses)):
                    losses.append(loss)
                    advance(f"loss {loss:.3f}")
                    if len(losses) % _LOG_EVERY == 0 or len(losses) in (1, steps):
                        tracker.log({"loss": float(np.mean(losses[-_LOG_EVERY:]))}, len(losses))
                pool = []
        finally:
            if losses:
                critic._save(out / "checkpoint")
    return tracker.rows


def _findable(name: str) -> str:
    """A hub id, or a folder's absolute path: the checkpoint will be loaded from elsewhere."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


def _survey(source: Episodes, problems: dict[str, str]) -> tuple[list[Recording], list[str], int]:
    """The usable episodes, and the cameras and frame size of the first."""
    names: list[str] = []
    usable, size, wide = [], 0, Model()
    wide.views = _MAX_CAMERAS
    for recording in source.recordings:
        try:
            source.instruction(recording)
            if not names:
                first = source.read(recording, np.zeros(1, int), wide)
                names, size = list(first.views), max(first.frames.shape[1:3])
            usable.append(recording)
        except Unusable as error:
            problems[recording.name] = str(error)
    if all(recording.success is False for recording in usable):
        raise _nothing_to_fit(problems)
    return usable, names, size


def _lessons(
    source: Episodes,
    recordings: list[Recording],
    critic: PairwiseCritic,
    labels: str,
    copies: int,
    rng: np.random.Generator,
    problems: dict[str, str],
) -> Iterator[list[Lesson]]:
    for recording in recordings:
        frames = evenly(recording.length, _FRAMES_READ)
        try:
            clip = source.read(recording, frames, critic)
            levels = _labels(recording, clip, frames, labels)
        except Unusable as error:
            problems[recording.name] = str(error)
            yield []
            continue
        facts = (critic._numbered(clip), source.instruction(recording), levels, recording.success is not False)
        yield [make_lesson(*facts, critic._reader.prepare, rng) for _ in range(copies)]


def _labels(recording: Recording, clip: Clip, frames: np.ndarray, labels: str) -> np.ndarray:
    levels = time_labels(list(clip.views.values()), frames)
    if labels == "time" or recording.success is False:
        return levels
    keyframes = list(recording.keyframes)
    if not keyframes and (gripper := recording.column("gripper")) is not None:
        keyframes = find_keyframes(gripper, recording.column("state"))
    return keyframe_labels(np.interp(keyframes, frames, levels).tolist(), levels)


def _nothing_to_fit(problems: dict[str, str]) -> UserError:
    cause = next(iter(problems.values()), "Every episode is labelled a failure; add one that succeeds.")
    return UserError(f"There is no successful episode to fit on. {cause}")
