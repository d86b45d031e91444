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

        If no answer comes at all, the VLM is asked once more, with the frames in another order.
        """
        rng = np.random.default_rng(clip.seed)
        values, answer = self._ask_shuffled(clip, instruction, rng)
        if answer.rejected or not answer.text.strip():  # every frame rests on this one answer
            values, answer = self._ask_shuffled(clip, instruction, rng)
        if np.isnan(values[1:]).all():
            raise Unusable(f"The VLM gave no usable percentage for any of {len(clip) - 1} frames: {answer.describe()}")
        return values

    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """Return more than 0.5 for a VOC of 0.5 or more. The anchor is left out, since the VLM was told its value."""
        times = 1 + np.flatnonzero(np.isfinite(progress[1:]))
        if len(np.unique(progress[times])) < 2:
            return math.nan
        return success_score(spearmanr(times, progress[times]).statistic, low=-1, threshold=_SUCCESS_VOC)

    def _ask_shuffled(self, clip: Clip, instruction: str, rng: np.random.Generator) -> tuple[np.ndarray, Answer]:
        """The progress [T] from one query in a new order, and the answer that it was read from."""
        order = 1 + rng.permutation(len(clip) - 1)
        first = 1 + sum(len(example.clip) for example in self._examples(clip))  # numbers run on from the examples'
        numbers = range(first, first + len(order))
        prompt = self._prompt(clip, instruction, order, numbers, rng)

        def is_complete(answer: Answer) -> bool:
            return not parse(answer.text, numbers, answer.truncated).failures

        (answer,) = self._ask([Query(prompt, self._decoding(len(order)), clip.seed)], is_complete)
        percentages = parse(answer.text, numbers, answer.truncated)
        failures = Counter(f"frames_{cause}" for cause in percentages.failures.values())
        self._count(unparsed=1 if failures else 0, **failures)
        values = np.zeros(len(clip))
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
