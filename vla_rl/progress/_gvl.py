"""GVL (arXiv 2411.04549): a frozen VLM gives a percentage to each of an episode's frames, shown shuffled."""

import math
from collections import Counter

import numpy as np
from scipy.stats import spearmanr

from vla_rl._nn.vlms import Prompt
from vla_rl._settings.models import GVLSettings
from vla_rl._support.errors import Unusable
from vla_rl.progress._gvl_parser import parse
from vla_rl.progress._vlm.model import VLMModel, success_score
from vla_rl.progress._vlm.prompts import builtin_template, escape_tags, fill, read_template
from vla_rl.progress._vlm.queries import Answer, Decoding, Query
from vla_rl.types import Clip

_SUCCESS_VOC = 0.5
_SPARE_TOKENS = 128
_TOKENS_PER_FRAME = 48  # enough for a sentence


class GVL(VLMModel, GVLSettings):
    """Asks a VLM once for each clip. Its first frame is shown as the anchor, at 0, and the others in a seeded order."""

    examples_of_any_task = True  # each is shown with its own instruction

    def __post_init__(self) -> None:
        super().__post_init__()
        slots = ["task", "frames"]
        if self.shots:
            slots.append("examples")
        self._template = read_template(self.template, "gvl", images=1, slots=slots)
        self._connect()
        if self.endpoint is None:
            self.concurrency = self.batch_size  # only several clips can fill a batch

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return [T]: the VLM's percentages as shares, in true order, with NaN for a frame that got none.

        Every frame rests on one answer. If that leaves more than one without a value, the VLM is asked again.
        """
        rng = np.random.default_rng(clip.seed)
        frames = np.arange(1, len(clip))
        values, answer = self._ask_shuffled(clip, instruction, frames, rng)
        lost = np.isnan(values[frames])
        if lost.sum() > 1 or lost.all():
            second_values, answer = self._ask_shuffled(clip, instruction, frames, rng)
            values = _filled(values, second_values)
        if np.isnan(values[frames]).all():
            values = self._ask_in_halves(clip, instruction, frames, rng)
        if np.isnan(values[frames]).all():
            raise Unusable(f"The VLM gave no usable percentage for any of {len(frames)} frames: {answer.describe()}")
        return values

    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """Return more than 0.5 for a VOC of 0.5 or more. The anchor is left out, since the VLM was told its value."""
        times = 1 + np.flatnonzero(np.isfinite(progress[1:]))
        if len(np.unique(progress[times])) < 2:
            return math.nan
        return success_score(spearmanr(times, progress[times]).statistic, low=-1, threshold=_SUCCESS_VOC)

    def _ask_in_halves(self, clip: Clip, instruction: str, frames: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The progress [T] of frames that got no answer together, as when a server's filter objects to one of them."""
        values = _no_values(clip)
        while len(frames) > 1:
            halves = [frames[::2], frames[1::2]]  # each spans the whole episode
            for half in halves:
                values = _filled(values, self._ask_shuffled(clip, instruction, half, rng)[0])
            unanswered = [half for half in halves if np.isnan(values[half]).all()]
            if len(unanswered) != 1:  # if both are, no single frame is the cause
                break
            (frames,) = unanswered
        return values

    def _ask_shuffled(
        self, clip: Clip, instruction: str, frames: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Answer]:
        """The progress [T] from one query about these frames in a new order, and the answer that it was read from."""
        order = frames[rng.permutation(len(frames))]
        first = 1 + sum(len(example.clip) for example in self._examples(clip))  # numbers run on from the examples'
        numbers = range(first, first + len(order))
        prompt = self._prompt(clip, instruction, order, numbers, rng)

        def is_complete(answer: Answer) -> bool:
            return not parse(answer.text, numbers, answer.truncated).failures

        (answer,) = self._ask([Query(prompt, self._decoding(len(order)), clip.seed)], is_complete)
        percentages = parse(answer.text, numbers, answer.truncated)
        failures = Counter(f"frames_{cause}" for cause in percentages.failures.values())
        self._count(unparsed=1 if failures else 0, **failures)
        values = _no_values(clip)
        values[order] = percentages.values / 100
        return values, answer

    def _decoding(self, frames: int) -> Decoding:
        max_tokens = self.max_tokens
        if max_tokens is None and self.endpoint is None:  # nothing else would stop a VLM that repeats itself
            max_tokens = _SPARE_TOKENS + _TOKENS_PER_FRAME * frames
        return Decoding(max_tokens, self.temperature)

    def _prompt(
        self, clip: Clip, instruction: str, order: np.ndarray, numbers: range, rng: np.random.Generator
    ) -> Prompt:
        frames: list[str | np.ndarray] = []
        for number, frame in zip(numbers, order, strict=True):
            frames += [f"Frame {number}: ", clip.frames[frame], "\n"]
        return fill(
            self._template,
            [clip.frames[0]],
            task=escape_tags(instruction),
            examples=self._examples_prompt(clip, rng),
            frames=frames,
            first=str(numbers.start),
            last=str(numbers.stop - 1),
        )

    def _examples_prompt(self, clip: Clip, rng: np.random.Generator) -> Prompt:
        """The examples' frames, shuffled, numbered from 1 and labelled."""
        prompt: list[str | np.ndarray] = []
        number = 1
        for example in self._examples(clip):
            frames: list[str | np.ndarray] = []
            for frame in rng.permutation(len(example.clip)):
                percentage = round(100 * example.progress[frame])
                frames += [f"Frame {number}: ", example.clip.frames[frame], f" {percentage}%\n"]
                number += 1
            prompt += fill(builtin_template("gvl_example"), task=escape_tags(example.instruction), frames=frames)
        return prompt


def _no_values(clip: Clip) -> np.ndarray:
    """[T]: the anchor's 0, and then NaN."""
    return np.append(0.0, np.full(len(clip) - 1, np.nan))


def _filled(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), others, values)
