"""The audit's clips: episodes whose truth is known, and doctored copies of those that succeed.

Every clip is as long as every other, so that its length gives nothing away.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from vla_rl._support.errors import Unusable
from vla_rl.progress._base import Model
from vla_rl.progress._clips import Episodes
from vla_rl.progress._sampling import evenly, spread
from vla_rl.rollout import collect
from vla_rl.sim._mistakes import MISTAKES, MistakenExpert
from vla_rl.sim._render.view import CAMERAS
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.types import RESERVED_PLACEMENTS, Clip, Episode, EpisodeSpec, Example

KINDS = ("expert", *MISTAKES)
LOOPS = 3
_FOREIGN = ("fold the towel in half", "pour the water into the glass")


@dataclass(frozen=True)
class Trial:
    kind: str  # one of KINDS, "recorded", or the way in which it was doctored
    name: str
    clip: Clip
    instruction: str
    success: bool
    foreign: bool = False  # the instruction is of a task that the audited episodes do not include


def simulated(
    make_env: Callable[..., LiberoEnv], model: Model, each: int, frames: int, seed: int, examples: Episodes | None
) -> Iterator[Trial]:
    """`each` episodes of every task and kind, from reserved placements, which no demonstration uses."""
    cameras = model.choose_cameras(list(CAMERAS))
    with closing(make_env(cameras=cameras, image_size=model.image_size or 256, num_envs=min(each, 4))) as env:
        instructions = [task.instruction for task in env.tasks]
        for task, instruction in enumerate(instructions):
            rng = np.random.default_rng([seed, task])

            def play(kind: str, count: int, task: int = task, rng: np.random.Generator = rng) -> Iterator[Episode]:
                actor = ScriptedExpert() if kind == "expert" else MistakenExpert(kind)
                numbers = (RESERVED_PLACEMENTS + rng.integers(RESERVED_PLACEMENTS, size=count)).tolist()
                for first in range(0, count, env.num_envs):
                    specs = [EpisodeSpec(task, number, number) for number in numbers[first : first + env.num_envs]]
                    yield from collect(env, actor, specs, keep_images=True)

            if examples:
                shown = examples.examples(instruction, model, seed)
            else:
                times = np.linspace(0, 1, model.example_frames)
                successes = [episode for episode in play("expert", model.shots) if episode.success]
                shown = tuple(Example(_clip(episode, cameras, len(times)), instruction, times) for episode in successes)
            for kind in KINDS:
                for index, episode in enumerate(play(kind, each)):
                    clip = replace(_clip(episode, cameras, frames), examples=shown, seed=episode.spec.seed % 2**32)
                    yield (trial := Trial(kind, f"{episode.task} #{index}", clip, episode.instruction, episode.success))
                    if kind == "expert" and episode.success:
                        yield from _doctored(trial, instructions, rng)


def recorded(
    source: Episodes, model: Model, count: int, frames: int, problems: list[dict[str, str]]
) -> Iterator[Trial]:
    """An episode without a label is taken to succeed."""
    instructions = list(dict.fromkeys(filter(None, map(source.text, source.recordings))))
    for index in evenly(len(source.recordings), count).tolist():
        recording = source.recordings[index]
        try:
            text = source.instruction(recording)
            clip = source.clip(index, spread(recording.length, frames), model)
        except Unusable as error:
            problems.append({"name": recording.name, "problem": str(error)})
            continue
        yield (trial := Trial("recorded", recording.name, clip, text, recording.success is not False))
        if trial.success:
            half = source.clip(index, spread(recording.length // 2, frames), model)
            yield replace(trial, kind="cut_short", clip=half, success=False)
            yield from _doctored(trial, instructions, np.random.default_rng([source.seed, index]))


def loop_frames(frames: int) -> np.ndarray:
    """Out to the middle of a clip, then back to its first quarter and out again, LOOPS times. It ends each time
    on the frame numbered `frames` // 2.
    """
    middle, stride = frames // 2, max(frames // (2 * LOOPS + 2), 1)
    back = np.linspace(middle, frames // 4, stride + 1).round().astype(int)
    out = spread(middle + 1, frames - 2 * LOOPS * stride)
    return np.r_[out, np.tile(np.r_[back[1:], back[-2::-1]], LOOPS)]


def _doctored(trial: Trial, instructions: list[str], rng: np.random.Generator) -> Iterator[Trial]:
    clip, frames, failure = trial.clip, len(trial.clip), replace(trial, success=False)
    yield replace(failure, kind="reversed", clip=clip.take(np.arange(frames)[::-1]))
    yield replace(failure, kind="frozen", clip=clip.take(np.zeros(frames, int)))
    yield replace(failure, kind="looping", clip=clip.take(loop_frames(frames)))
    others = [text for text in instructions if text.casefold() != trial.instruction.casefold()]
    choices = others or [text for text in _FOREIGN if text != trial.instruction]
    unrelated = replace(clip, truth=None if clip.truth is None else np.zeros(frames))
    yield Trial("wrong_instruction", trial.name, unrelated, choices[rng.integers(len(choices))], False, not others)


def _clip(episode: Episode, cameras: list[str], frames: int) -> Clip:
    whole = Clip({camera: episode.images[camera] for camera in cameras}, truth=episode.progress)
    return whole.take(spread(len(whole), frames))
