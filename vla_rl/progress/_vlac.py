"""VLAC (arXiv 2509.15937): a critic that scores a pair of frames, as a share of the work that remained."""

import math
import re
from dataclasses import dataclass

import numpy as np
from PIL import Image

from vla_rl._support.errors import Unusable, check_choice, check_count, check_flag
from vla_rl.progress._prompts import Answer, Prompt, Query, Settings, as_text, builtin, fill
from vla_rl.progress._vlm import VLMModel, chain, confidence
from vla_rl.types import Clip

RULES = ("default", "inverse", "mixed")
_NUMBER = re.compile(r"\s*(?:<score>|<done>)?\s*([-+]?) ?(\d{1,4})(\.\d+)? ?%?\s*(?:</score>|</done>)?\.?\s*")


def accumulate(scores: np.ndarray, rule: str = "default") -> np.ndarray:
    """[n + 1] values from 0, for n scores in -1..1. There is no floor. A NaN score gives NaN, and moves nothing."""
    value, values = 0.0, [0.0]
    for score in scores:
        if math.isnan(score):
            values.append(math.nan)
            continue
        if score > 0 or rule == "default":
            value += (1 - value) * score
        elif rule == "mixed" and value <= 0.5:
            value *= 1 + score
        else:  # the authors divide by zero at a score of -1; here that counts as -0.99
            value = 1 - max(1 - value, 0.01) / max(1 + score, 0.01)
            value = max(value, 0.1) if rule == "mixed" else value
        values.append(value)
    return np.array(values)


def read_number(answer: Answer, soft: bool = False) -> float:
    """The answer's number, if that is all it says. With `soft`, each digit token becomes its likely rivals' mean."""
    # Among the tokens, servers list the one that ends the answer too.
    match = _NUMBER.match("".join(answer.tokens) if soft else answer.text)
    if match is None or answer.truncated or not _NUMBER.fullmatch(answer.text):
        return math.nan
    size, point, end = float(match[2] + (match[3] or "")), match.end(2), 0
    for token, rivals in zip(answer.tokens if soft else [], answer.alternatives, strict=False):
        end += len(token)
        digits = token.strip()
        if not digits.isdecimal() or not rivals:
            continue
        floor = max(p for _, p in rivals) + math.log(0.1)
        whole = digits == match[2]  # a token that is the whole number may give way to one of any length
        numeric = [
            (int(rival), math.exp(p))
            for rival, p in rivals
            if rival.strip().isdecimal() and p > floor and (whole or len(rival.strip()) == len(digits))
        ]
        if numeric:
            mean = sum(value * p for value, p in numeric) / sum(p for _, p in numeric)
            size += (mean - int(digits)) * 10.0 ** (point - end + (end > point))
    return -size if match[1] == "-" else size


def reference(length: int, count: int) -> list[tuple[int, int]]:
    """The (frame, percentage) pairs that stand for a reference episode."""
    return [(j * (length - 1) // (count - 1), 100 * j // (count - 1)) for j in range(count)]


@dataclass(kw_only=True, eq=False)
class VLAC(VLMModel):
    """One query for each pair of neighbouring frames, in the words that the released checkpoints were trained on."""

    vlm: str = "InternRobotics/VLAC"
    max_frames: int = 32
    shots: int = 0
    example_frames: int = 9
    accumulation: str = "default"
    soft: bool = False

    def __post_init__(self) -> None:
        check_count("max_frames", self.max_frames, low=2)
        check_count("shots", self.shots, low=0, high=1)
        check_count("example_frames", self.example_frames, low=2, high=11)
        check_choice("accumulation", self.accumulation, RULES)
        check_flag("soft", self.soft)
        self._settings = Settings(max_tokens=12, system=builtin("vlac_system"), alternatives=10 * self.soft)
        super().__post_init__()

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        return self._curve(clip, instruction, sign=1)

    def swapped_progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """The curve from asking each pair the other way round and negating the answer. Its VOC is VROC."""
        return self._curve(clip, instruction, sign=-1)

    def pair_scores(self, clip: Clip, pairs: np.ndarray, instruction: str) -> np.ndarray:
        """[n] in -1..1, for [n, 2] frame indices (before, after); NaN where the answer is unusable."""
        return self._pairs(clip, pairs, instruction)[0]

    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """The done signal of the last frame. A soft one counts from 0.9, which is mapped to 0.5."""
        prompt = fill(builtin("vlac_done"), [_resize(clip.frames[-1])], task=as_text(instruction))
        (done,), _ = self._numbers([Query(prompt, self._settings)], self._read_done)
        return confidence(done, low=0, threshold=0.9)

    def _curve(self, clip: Clip, instruction: str, sign: int) -> np.ndarray:
        causes = []

        def score(pairs: np.ndarray) -> np.ndarray:
            scores, cause = self._pairs(clip, pairs[:, ::sign], instruction)
            causes.append(cause)
            return sign * scores

        steps = chain(score, np.arange(len(clip)), len(clip))
        if np.isnan(steps).all():
            raise Unusable(f"The VLM gave no usable score: {causes[0]}")
        return accumulate(steps, self.accumulation)

    def _pairs(self, clip: Clip, pairs: np.ndarray, instruction: str) -> tuple[np.ndarray, str]:
        frames = {t: _resize(clip.frames[t]) for t in np.unique(pairs)}
        template, context = "{context}" + builtin("vlac_pair"), self._context(clip, instruction)
        prompts = [fill(template, [frames[i], frames[j]], context=context, task=as_text(instruction)) for i, j in pairs]
        return self._numbers([Query(prompt, self._settings) for prompt in prompts], self._read_score)

    def _context(self, clip: Clip, instruction: str) -> Prompt:
        if not self.shots:
            return []
        (example,) = self._examples(clip)
        frames: list[str | np.ndarray] = []
        for t, percentage in reference(len(example.clip), min(self.example_frames, len(example.clip))):
            frames += [f" {percentage}% ", _resize(example.clip.frames[t]), "\n"]
        task = as_text(example.instruction or instruction)
        return fill(builtin("vlac_reference") + "\n", [_resize(clip.frames[0])], task=task, frames=frames)

    def _read_score(self, answer: Answer) -> float:
        # A long step back is more than all the remaining work, and the labels allow that. A step forward cannot be.
        if not read_number(answer) <= 100:
            return math.nan
        return float(np.clip(read_number(answer, self.soft) / 100, -1, 1))

    def _read_done(self, answer: Answer) -> float:
        return float(np.clip(read_number(answer, self.soft), 0, 1)) if read_number(answer) in (0, 1) else math.nan


def _resize(frame: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(frame).resize((448, 448), Image.Resampling.LANCZOS))
