"""Robo-Dopamine (arXiv 2512.23703): hops between states seen from several cameras, and three estimates fused.

A hop is the VLM's answer for two states, from -1 to 1. Forward, it is the share of the remaining work that was done.
Back, it is the share of the finished work that was lost.
"""

import math
import re
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vla_rl._settings.fields import PathLike
from vla_rl._settings.models import DopamineSettings
from vla_rl._support.console import say
from vla_rl._support.errors import Unusable, UserError
from vla_rl.progress._vlm.model import Numbers, VLMModel, score_steps, success_score
from vla_rl.progress._vlm.prompts import escape_tags, fill, read_template
from vla_rl.progress._vlm.queries import Answer, Decoding, Query
from vla_rl.types import Clip

_MIN_PIXELS = 12_544  # in an image, as the released checkpoints are run
_MAX_PIXELS = 76_800
_VIEWS_OF_A_STATE = 3
_SUCCESS_PROGRESS = 0.95
_RELEASED_WEIGHTS = re.compile(r"dopamine.grm", re.IGNORECASE)
_FIRST_RELEASE = re.compile(r"dopamine.grm.[38]b", re.IGNORECASE)
_SCORE = re.compile(r"<score>\s*([-+]?\d+(?:\.\d+)?(?= ?%)|0) ?%?\s*</score>")


class Dopamine(VLMModel, DopamineSettings):
    """Each query shows the start, the goal, and three views each of a state before and a state after."""

    example_frames = 2  # only the last is used, as the goal

    def __post_init__(self) -> None:
        super().__post_init__()
        self._template = read_template(self.template, "dopamine", images=2 + 2 * _VIEWS_OF_A_STATE, slots=["task"])
        self._warn_about_released_weights()
        # The scored episode's own last frame is never the goal: every failure would reach it.
        self._goal_image = None if self.goal is None else _read_image(self.goal)
        self.shots = 1 if self.goal is None else 0
        self._connect()

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return [T], estimated as `mode` says, with NaN for a frame whose answer was unusable."""
        if self.mode == "forward":
            values, problem = self._forward(clip, instruction)
        elif self.mode == "backward":
            values, problem = self._backward(clip, instruction)
        elif self.mode == "incremental":
            values, problem = self._incremental(clip, instruction)
        else:
            values, problem = self._fused(clip, instruction)
        if np.isnan(values).all():
            raise Unusable(f"The VLM gave no usable <score>: {problem or 'the clip has one frame'}")
        return np.append(0.0, values)

    def pair_scores(self, clip: Clip, pairs: np.ndarray, instruction: str) -> np.ndarray:
        """Return hops [n], for frame numbers [n, 2] (before, after). An unusable answer gives NaN."""
        from_the_start = np.arange(len(clip))[pairs]  # a negative number counts from the end
        return self._hops(clip, instruction, from_the_start).values

    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """Return more than 0.5 for a final progress of 0.95 or more."""
        return success_score(progress[-1], low=0, threshold=_SUCCESS_PROGRESS)

    def _warn_about_released_weights(self) -> None:
        if _FIRST_RELEASE.search(self.vlm):
            say(f"Warning: {self.vlm} had faulty training data. Its authors advise {DopamineSettings.vlm}.")
        if _RELEASED_WEIGHTS.search(self.vlm) and self.template is None:
            say(
                f"Warning: {self.vlm} was tuned on its authors' prompt, and gets a shorter one. Download "
                "examples/inference.py from github.com/FlagOpen/Robo-Dopamine, and give it as model.template."
            )

    # Each of the four estimates is [T - 1], for the frames after the first.

    def _forward(self, clip: Clip, instruction: str) -> Numbers:
        hops, problem = self._hops_from(0, clip, instruction)
        return Numbers(np.clip(hops, 0, 1), problem)

    def _backward(self, clip: Clip, instruction: str) -> Numbers:
        hops, problem = self._hops_from(len(clip), clip, instruction)
        return Numbers(np.clip(1 + hops, 0, 1), problem)

    def _incremental(self, clip: Clip, instruction: str) -> Numbers:
        hops, problem = score_steps(partial(self._hops, clip, instruction), np.arange(len(clip)), len(clip))
        values = np.full(len(hops), np.nan)
        previous = 0.0
        for step in np.flatnonzero(np.isfinite(hops)):
            previous = advance(previous, hops[step])
            values[step] = previous
        return Numbers(values, problem)

    def _fused(self, clip: Clip, instruction: str) -> Numbers:
        forward = self._forward(clip, instruction)
        if np.isnan(forward.values).all():
            return forward
        backward = self._backward(clip, instruction)
        has_both = 1 + np.flatnonzero(np.isfinite(forward.values + backward.values))
        hops = score_steps(partial(self._hops, clip, instruction), np.append(0, has_both), len(clip))
        values = np.full(len(hops.values), np.nan)
        previous = 0.0
        for step in np.flatnonzero(np.isfinite(hops.values)):
            previous = fuse(previous, hops.values[step], forward.values[step], backward.values[step], self.guard)
            values[step] = previous
        return Numbers(values, forward.problem or backward.problem or hops.problem)

    def _hops_from(self, anchor: int, clip: Clip, instruction: str) -> Numbers:
        later = np.arange(1, len(clip))
        return self._hops(clip, instruction, np.stack([np.full_like(later, anchor), later], axis=1))

    def _hops(self, clip: Clip, instruction: str, pairs: np.ndarray) -> Numbers:
        """In `pairs`, the number after the last frame's stands for the goal."""
        start = _rescale(clip.frames[0])
        goal = _rescale(self._goal_frame(clip))
        cameras = list(clip.views.values())[: self.views]
        states = {}
        for frame in np.unique(pairs):
            views = [goal] if frame == len(clip) else [_rescale(camera[frame]) for camera in cameras]
            while len(views) < _VIEWS_OF_A_STATE:
                views.append(views[-1])
            states[frame] = views

        decoding = Decoding(self.max_tokens, self.temperature)
        queries = []
        for before, after in pairs:
            prompt = fill(self._template, [start, goal, *states[before], *states[after]], task=escape_tags(instruction))
            # A seed for each pair, or their sampling noise would be the same.
            seed = int(np.random.SeedSequence([clip.seed, before, after]).generate_state(1)[0])
            queries.append(Query(prompt, decoding, seed))
        return self._ask_numbers(queries, read_hop)

    def _goal_frame(self, clip: Clip) -> np.ndarray:
        if self._goal_image is not None:
            return self._goal_image
        return self._examples(clip)[0].clip.frames[-1]


def read_hop(answer: Answer) -> float:
    """Return the hop that an answer states, or NaN unless it states exactly one."""
    text = answer.text.replace("\N{MINUS SIGN}", "-")
    percentages = {float(number) for number in _SCORE.findall(text)}
    if len(percentages) != 1:
        return math.nan
    return float(np.clip(percentages.pop() / 100, -1, 1))


def advance(previous: float, hop: float) -> float:
    """Return the progress after a hop from `previous`."""
    if hop >= 0:
        return previous + hop * (1 - previous)
    return previous + hop * previous


def fuse(previous: float, hop: float, forward: float, backward: float, guard: float | None = None) -> float:
    """Return the mean of the three estimates or, with a `guard`, a step that shrinks as two of them disagree."""
    incremental = advance(previous, hop)
    if guard is None:
        return (incremental + forward + backward) / 3
    middle = (forward + backward) / 2
    disagreement = abs(backward - forward) / (middle + 1e-8)
    weight = math.exp(-guard * disagreement**2)
    return previous + weight / 2 * (middle + incremental - 2 * previous)


def _rescale(frame: np.ndarray) -> np.ndarray:
    """With its shape kept, and its number of pixels brought within the limits."""
    height, width = frame.shape[:2]
    pixels = height * width
    scale = math.sqrt(min(max(pixels, _MIN_PIXELS), _MAX_PIXELS) / pixels)
    rounded = math.ceil if scale > 1 else math.floor
    return np.asarray(Image.fromarray(frame).resize((rounded(width * scale), rounded(height * scale))))


def _read_image(path: PathLike) -> np.ndarray:
    try:
        with Image.open(Path(path).expanduser()) as image:
            return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"The goal image {path} cannot be read ({error}). Give a PNG or JPEG file.") from None
