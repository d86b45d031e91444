"""Robo-Dopamine (arXiv 2512.23703): hops between states seen from several cameras, and three estimates fused."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vla_rl._support.errors import Unusable, UserError, check_choice, check_count, check_number
from vla_rl.progress._prompts import Answer, Query, Settings, as_text, fill, read_template
from vla_rl.progress._vlm import VLMModel, chain, confidence
from vla_rl.types import Clip

MODES = ("fused", "incremental", "forward", "backward")
MIN_PIXELS, MAX_PIXELS = 12_544, 76_800  # for each image, as the released checkpoint is run


def read_hop(answer: Answer) -> float:
    """The hop in -1..1; NaN unless the answer states exactly one."""
    text = answer.text.replace("\u2212", "-")
    stated = {float(x) for x in re.findall(r"<score>\s*([-+]?\d+(?:\.\d+)?(?= ?%)|0) ?%?\s*</score>", text)}
    return float(np.clip(stated.pop() / 100, -1, 1)) if len(stated) == 1 else math.nan


def advance(previous: float, hop: float) -> float:
    """A hop forward is a share of the work that remained, and a hop back a share of the work done."""
    return previous + hop * (1 - previous if hop >= 0 else previous)


def fuse(previous: float, hop: float, forward: float, backward: float, guard: float | None = None) -> float:
    """The mean of the three estimates or, with a `guard`, a step that shrinks as the two anchored ones disagree."""
    incremental = advance(previous, hop)
    if guard is None:
        return (incremental + forward + backward) / 3
    middle = (forward + backward) / 2
    weight = math.exp(-guard * (abs(backward - forward) / (middle + 1e-8)) ** 2)
    return previous + weight / 2 * (middle + incremental - 2 * previous)


@dataclass(kw_only=True, eq=False)
class Dopamine(VLMModel):
    """Each query shows the start, the goal, and three views each of a state before and a state after."""

    vlm: str = "tanhuajie2001/Robo-Dopamine-GRM-3B"
    max_frames: int = 32
    views: int = 3
    mode: str = "fused"
    guard: float | None = None
    goal: str | None = None
    temperature: float = 0.0
    max_tokens: int = 32
    template: str | None = None

    def __post_init__(self) -> None:
        check_count("max_frames", self.max_frames, low=2)
        check_count("views", self.views, high=3)
        check_choice("mode", self.mode, MODES)
        if self.guard is not None:
            check_number("guard", self.guard)
            if self.mode != "fused":
                raise UserError("guard has no effect unless mode is fused. Leave it out.")
        check_number("temperature", self.temperature)
        check_count("max_tokens", self.max_tokens)
        self._template = read_template(self.template, "dopamine", images=8, slots=["task"])
        # The scored episode's own last frame is never the goal: every failure would reach it.
        self._goal_image = None if self.goal is None else _read_image(self.goal)
        self.shots, self.example_frames = int(self.goal is None), 2
        super().__post_init__()

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        causes = []

        def hops(pairs: np.ndarray) -> np.ndarray:
            scores, cause = self._hops(clip, pairs, instruction)
            causes.append(cause)
            return scores

        later = np.arange(1, len(clip))
        forward = backward = np.zeros(len(later))
        if self.mode in ("fused", "forward"):
            forward = np.clip(hops(np.stack([0 * later, later], axis=1)), 0, 1)
        if self.mode in ("fused", "backward") and not np.isnan(forward).all():
            backward = np.clip(1 + hops(np.stack([0 * later + len(clip), later], axis=1)), 0, 1)
        values = np.append(0.0, backward if self.mode == "backward" else forward)
        if self.mode in ("fused", "incremental"):
            steps = chain(hops, np.append(0, later[np.isfinite(forward + backward)]), len(clip))
            previous = 0.0
            for t, hop, ahead, behind in zip(later, steps, forward, backward, strict=True):
                values[t] = (
                    fuse(previous, hop, ahead, behind, self.guard) if self.mode == "fused" else advance(previous, hop)
                )
                previous = previous if math.isnan(hop) else values[t]
        if np.isnan(values[1:]).all():
            raise Unusable(f"The VLM gave no usable <score>: {next(filter(None, causes), 'the clip has one frame')}")
        return values

    def pair_scores(self, clip: Clip, pairs: np.ndarray, instruction: str) -> np.ndarray:
        """[n] hops in -1..1, for [n, 2] frame indices (before, after); NaN where the answer is unusable."""
        return self._hops(clip, np.arange(len(clip))[pairs], instruction)[0]

    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """Yes for a final progress of 0.95 or more."""
        return confidence(progress[-1], low=0, threshold=0.95)

    def _hops(self, clip: Clip, pairs: np.ndarray, instruction: str) -> tuple[np.ndarray, str]:
        """The index after the last frame stands for the goal."""
        goal = _fit(self._examples(clip)[0].clip.frames[-1] if self._goal_image is None else self._goal_image)
        cameras = list(clip.views.values())[: self.views]
        states = {}
        for t in np.unique(pairs):
            seen = [goal] if t == len(clip) else [_fit(frames[t]) for frames in cameras]
            states[t] = seen + seen[-1:] * (3 - len(seen))
        start, settings, task = _fit(clip.frames[0]), Settings(self.max_tokens, self.temperature), as_text(instruction)
        queries = [
            # A seed for each pair, or their sampling noise would be the same.
            Query(
                fill(self._template, [start, goal, *states[i], *states[j]], task=task),
                settings,
                int(np.random.SeedSequence([clip.seed, i, j]).generate_state(1)[0]),
            )
            for i, j in pairs
        ]
        return self._numbers(queries, read_hop)


def _fit(frame: np.ndarray) -> np.ndarray:
    height, width = frame.shape[:2]
    scale = math.sqrt(min(max(height * width, MIN_PIXELS), MAX_PIXELS) / (height * width))
    whole = math.ceil if scale > 1 else math.floor
    return np.asarray(Image.fromarray(frame).resize((whole(width * scale), whole(height * scale))))


def _read_image(path: str) -> np.ndarray:
    try:
        with Image.open(Path(str(path)).expanduser()) as image:
            return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    except (OSError, ValueError) as error:
        raise UserError(f"The goal image {path} cannot be read ({error}). Give a PNG or JPEG file.") from None
