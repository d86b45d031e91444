"""The audit's clips: episodes whose truth is known, and doctored copies of those that succeed.

Every clip is as long as every other, so that its length gives nothing away.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from vla_rl._adapters.env import adapt_env
from vla_rl._output.journal import Journal
from vla_rl._settings.assess import AUDIT_LOOPS
from vla_rl._settings.envs import CAMERAS
from vla_rl._support.errors import Unusable
from vla_rl.progress import ClipReader, Judge, resampled_frames
from vla_rl.rollout import collect
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.expert import MISTAKES, MistakenExpert, ScriptedExpert
from vla_rl.types import RESERVED_PLACEMENTS, Clip, Episode, EpisodeSpec, Example

SIMULATED_KINDS = ("expert", *MISTAKES)

_IMAGE_SIZE = 256  # for a model that has no size of its own
_MAX_ROWS = 4
_UNRELATED_INSTRUCTIONS = ("fold the towel in half", "pour the water into the glass")


@dataclass(frozen=True)
class Trial:
    """A clip to show to the model, with what is known of it."""

    kind: str  # one of SIMULATED_KINDS, "recorded", or the way in which it was doctored
    name: str
    clip: Clip
    instruction: str
    success: bool
    unrelated: bool = False  # the instruction is of a task that the audited episodes do not include


def simulated_trials(
    make_env: Callable[..., LiberoEnv],
    judge: Judge,
    count: int,
    frames: int,
    seed: int,
    examples: ClipReader | None,
    journal: Journal,
) -> Iterator[Trial]:
    """Yield `count` episodes of every task and kind, and doctored copies of the expert's successes."""
    cameras = judge.choose_cameras(list(CAMERAS))
    env = make_env(cameras=cameras, image_size=judge.image_size or _IMAGE_SIZE, num_envs=min(count, _MAX_ROWS))
    with closing(env):
        journal.check_same(**adapt_env(env).conditions)
        instructions = [task.instruction for task in env.tasks]
        for task, instruction in enumerate(instructions):
            rng = np.random.default_rng([seed, task])
            play = partial(_play, env, task, cameras, rng, journal)
            if examples:
                shown = examples.examples(instruction, judge, seed)
            else:
                times = np.linspace(0, 1, judge.example_frames)
                successes = [trial for trial in play("expert", judge.shots, len(times)) if trial.success]
                shown = tuple(Example(replace(trial.clip, seed=0), instruction, times) for trial in successes)
            for kind in SIMULATED_KINDS:
                for played in play(kind, count, frames):
                    trial = replace(played, clip=replace(played.clip, examples=shown))
                    yield trial
                    if kind == "expert" and trial.success:
                        yield from _doctored(trial, instructions, rng)


def recorded_trials(
    reader: ClipReader, judge: Judge, indices: list[int], frames: int, problems: list[dict[str, str]]
) -> Iterator[Trial]:
    """Yield these recordings, and doctored copies of those that are not labelled as failures.

    A recording that cannot be read is added to `problems`.
    """
    stated = (reader.instruction(recording) for recording in reader.recordings)
    instructions = [instruction for instruction in dict.fromkeys(stated) if instruction]
    for index in indices:
        recording = reader.recordings[index]
        try:
            reader.check(recording)
            clip = reader.read_with_examples(index, resampled_frames(recording.length, frames), judge)
        except Unusable as error:
            problems.append({"name": recording.name, "problem": str(error)})
            continue
        trial = Trial("recorded", recording.name, clip, reader.instruction(recording), recording.success is not False)
        yield trial
        if trial.success:
            first_half = reader.read_with_examples(index, resampled_frames(recording.length // 2, frames), judge)
            yield replace(trial, kind="cut_short", clip=first_half, success=False)
            yield from _doctored(trial, instructions, np.random.default_rng([reader.seed, index]))


def loop_frames(frames: int) -> np.ndarray:
    """Return as many frame numbers: out to the clip's middle, then back to its first quarter and out, in loops."""
    middle = frames // 2
    steps_each_way = max(frames // (2 * AUDIT_LOOPS + 2), 1)
    way_back = np.linspace(middle, frames // 4, steps_each_way + 1).round().astype(int)
    way_out = way_back[::-1]
    loop = np.concatenate([way_back[1:], way_out[1:]])
    approach = resampled_frames(middle + 1, frames - AUDIT_LOOPS * len(loop))
    return np.concatenate([approach, np.tile(loop, AUDIT_LOOPS)])


def loop_ends(frames: int) -> np.ndarray:
    """Return the places in a looping clip where the first loop begins, and where each loop ends."""
    at_the_middle = np.flatnonzero(loop_frames(frames) == frames // 2)
    return at_the_middle[-AUDIT_LOOPS - 1 :]


def _play(
    env: LiberoEnv,
    task: int,
    cameras: list[str],
    rng: np.random.Generator,
    journal: Journal,
    kind: str,
    count: int,
    frames: int,
) -> Iterator[Trial]:
    """From reserved placements, which no demonstration uses."""
    actor = ScriptedExpert() if kind == "expert" else MistakenExpert(kind)
    placements = (RESERVED_PLACEMENTS + rng.integers(RESERVED_PLACEMENTS, size=count)).tolist()
    specs = [EpisodeSpec(task, seed=placement, placement=placement) for placement in placements]

    def film(batch: list[EpisodeSpec]) -> list[dict[str, Any]]:
        return [_filmed(episode, cameras, frames) for episode in collect(env, actor, batch, keep_images=True)]

    for first in range(0, count, env.num_envs):  # a batch at a time, so that few frames are in memory
        batch = specs[first : first + env.num_envs]
        films = journal.remember(f"{kind}-{task}-{batch[0].seed}", partial(film, batch))
        for index, each in enumerate(films, start=first):
            clip = Clip(each["views"], seed=specs[index].seed % 2**32, truth=each["truth"])
            yield Trial(kind, f"{each['task']} #{index}", clip, each["instruction"], each["success"])


def _doctored(trial: Trial, instructions: list[str], rng: np.random.Generator) -> Iterator[Trial]:
    clip = trial.clip
    frames = len(clip)
    failure = replace(trial, success=False)
    yield replace(failure, kind="reversed", clip=clip.take(np.arange(frames)[::-1]))
    yield replace(failure, kind="frozen", clip=clip.take(np.zeros(frames, int)))
    yield replace(failure, kind="looping", clip=clip.take(loop_frames(frames)))

    other_tasks = [text for text in instructions if text.casefold() != trial.instruction.casefold()]
    choices = other_tasks or [text for text in _UNRELATED_INSTRUCTIONS if text != trial.instruction]
    yield replace(
        failure,
        kind="wrong_instruction",
        clip=replace(clip, truth=None if clip.truth is None else np.zeros(frames)),
        instruction=choices[rng.integers(len(choices))],
        unrelated=not other_tasks,
    )


def _filmed(episode: Episode, cameras: list[str], frames: int) -> dict[str, Any]:
    """What a trial needs of an episode, as plain data."""
    moments = resampled_frames(len(episode.progress), frames)
    return {
        "task": episode.task,
        "instruction": episode.instruction,
        "success": episode.success,
        "views": {camera: episode.images[camera][moments] for camera in cameras},
        "truth": episode.progress[moments],
    }
