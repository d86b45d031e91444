"""VLAC (arXiv 2509.15937): a VLM that was tuned to score a pair of frames, as a share of the work that remained."""

import math
import re

import numpy as np
from PIL import Image

from vla_rl._nn.vlms import Prompt
from vla_rl._settings.models import VLACSettings
from vla_rl._support.errors import Unusable
from vla_rl.progress._vlm.model import Numbers, VLMModel, score_steps, success_score
from vla_rl.progress._vlm.prompts import builtin_template, escape_tags, fill
from vla_rl.progress._vlm.queries import Answer, Decoding, Query
from vla_rl.types import Clip

_IMAGE_SIZE = 448
_MAX_TOKENS = 12
_SOFT_ALTERNATIVES = 10
_SOFT_MIN_RATIO = 0.1  # a soft number leaves out tokens that are less likely than this share of the likeliest
_DONE_THRESHOLD = 0.9
_NUMBER = re.compile(
    r"\s*(?:<score>|<done>)?\s*(?P<sign>[-+]?) ?(?P<whole>\d{1,4})(?P<fraction>\.\d+)? ?%?"
    r"\s*(?:</score>|</done>)?\.?\s*"
)


class VLAC(VLMModel, VLACSettings):
    """Asks once for each pair of neighbouring frames, in the words that the released checkpoints were trained on."""

    def __post_init__(self) -> None:
        super().__post_init__()
        alternatives = _SOFT_ALTERNATIVES if self.soft else 0
        self._decoding = Decoding(_MAX_TOKENS, system=builtin_template("vlac_system"), alternatives=alternatives)
        self._connect()

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return [T]: the scores of neighbouring frames, accumulated from 0."""
        return self._accumulated(clip, instruction, swapped=False)

    def swapped_progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return the curve from asking each pair the other way round and negating the answer. Its VOC is VROC."""
        return self._accumulated(clip, instruction, swapped=True)

    def pair_scores(self, clip: Clip, pairs: np.ndarray, instruction: str) -> np.ndarray:
        """Return scores [n] from -1 to 1, for frame numbers [n, 2] (before, after). An unusable answer gives NaN."""
        return self._score_pairs(clip, pairs, instruction).values

    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """Return the done signal of the last frame. A soft one counts from 0.9, which is mapped to 0.5."""
        prompt = fill(builtin_template("vlac_done"), [_resize(clip.frames[-1])], task=escape_tags(instruction))
        (done,) = self._ask_numbers([Query(prompt, self._decoding)], self._read_done).values
        return success_score(done, low=0, threshold=_DONE_THRESHOLD)

    def _accumulated(self, clip: Clip, instruction: str, swapped: bool) -> np.ndarray:
        def score_pairs(pairs: np.ndarray) -> Numbers:
            if not swapped:
                return self._score_pairs(clip, pairs, instruction)
            scores, problem = self._score_pairs(clip, pairs[:, ::-1], instruction)
            return Numbers(-scores, problem)

        steps, problem = score_steps(score_pairs, np.arange(len(clip)), len(clip))
        if np.isnan(steps).all():
            raise Unusable(f"The VLM gave no usable score: {problem}")
        return accumulate(steps, self.accumulation)

    def _score_pairs(self, clip: Clip, pairs: np.ndarray, instruction: str) -> Numbers:
        images = {frame: _resize(clip.frames[frame]) for frame in np.unique(pairs)}
        template = "{reference}" + builtin_template("vlac_pair")
        reference = self._reference_prompt(clip, instruction)
        queries = []
        for before, after in pairs:
            prompt = fill(template, [images[before], images[after]], reference=reference, task=escape_tags(instruction))
            queries.append(Query(prompt, self._decoding))
        return self._ask_numbers(queries, self._read_score)

    def _reference_prompt(self, clip: Clip, instruction: str) -> Prompt:
        """A successful episode's labelled frames, and this clip's first. Empty without `shots`."""
        if not self.shots:
            return []
        (example,) = self._examples(clip)
        frames: list[str | np.ndarray] = []
        for frame, percentage in reference_frames(len(example.clip), min(self.example_frames, len(example.clip))):
            frames += [f" {percentage}% ", _resize(example.clip.frames[frame]), "\n"]
        task = escape_tags(example.instruction or instruction)
        return fill(builtin_template("vlac_reference") + "\n", [_resize(clip.frames[0])], task=task, frames=frames)

    def _read_score(self, answer: Answer) -> float:
        # A long step back is more than all the remaining work, and the labels allow that. A step forward cannot be.
        stated = read_number(answer)
        if math.isnan(stated) or stated > 100:
            return math.nan
        return float(np.clip(read_number(answer, self.soft) / 100, -1, 1))

    def _read_done(self, answer: Answer) -> float:
        if read_number(answer) not in (0, 1):
            return math.nan
        return float(np.clip(read_number(answer, self.soft), 0, 1))


def accumulate(scores: np.ndarray, rule: str = "default") -> np.ndarray:
    """Return n + 1 values from 0, for n scores from -1 to 1. A NaN score gives NaN, and moves nothing."""
    value = 0.0
    values = [value]
    for score in scores:
        if math.isnan(score):
            values.append(math.nan)
        else:
            value = _apply_score(value, score, rule)
            values.append(value)
    return np.array(values)


def read_number(answer: Answer, soft: bool = False) -> float:
    """Return the answer's number if that is all it says, and otherwise NaN.

    With `soft`, each token of digits is replaced by the mean of its likely alternatives.
    """
    if answer.truncated or not _NUMBER.fullmatch(answer.text):
        return math.nan
    # Among the tokens, servers list the one that ends the answer too, so only their beginning must match.
    match = _NUMBER.match("".join(answer.tokens) if soft else answer.text)
    if match is None:
        return math.nan
    magnitude = float(match["whole"] + (match["fraction"] or ""))
    if soft:
        magnitude = _soften(magnitude, match, answer)
    return -magnitude if match["sign"] == "-" else magnitude


def reference_frames(length: int, count: int) -> list[tuple[int, int]]:
    """Return the `count` pairs of frame number and percentage that stand for a reference episode."""
    return [(index * (length - 1) // (count - 1), 100 * index // (count - 1)) for index in range(count)]


def _apply_score(value: float, score: float, rule: str) -> float:
    if score > 0 or rule == "default":
        return value + (1 - value) * score
    if rule == "mixed" and value <= 0.5:
        return value * (1 + score)
    # The authors divide by zero at a score of -1. Here that counts as -0.99.
    undone = 1 - max(1 - value, 0.01) / max(1 + score, 0.01)
    return max(undone, 0.1) if rule == "mixed" else undone


def _soften(magnitude: float, match: re.Match[str], answer: Answer) -> float:
    decimal_point = match.end("whole")
    token_end = 0
    for token, alternatives in zip(answer.tokens, answer.alternatives, strict=False):
        token_end += len(token)
        digits = token.strip()
        if not digits.isdecimal() or not alternatives:
            continue
        # A token that is the whole number may give way to one of any length.
        mean = _mean_number(alternatives, length=None if digits == match["whole"] else len(digits))
        if mean is None:
            continue
        exponent = decimal_point - token_end  # of the token's last digit
        if token_end > decimal_point:
            exponent += 1  # the point itself is no digit
        magnitude += (mean - int(digits)) * 10.0**exponent
    return magnitude


def _mean_number(alternatives: list[tuple[str, float]], length: int | None) -> float | None:
    """The mean of the likely tokens that are numbers of `length` digits, weighted by their probability."""
    floor = max(log_prob for _, log_prob in alternatives) + math.log(_SOFT_MIN_RATIO)
    weighted_sum = 0.0
    total = 0.0
    for token, log_prob in alternatives:
        digits = token.strip()
        if digits.isdecimal() and log_prob > floor and length in (None, len(digits)):
            weighted_sum += int(digits) * math.exp(log_prob)
            total += math.exp(log_prob)
    return weighted_sum / total if total else None


def _resize(frame: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(frame).resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.LANCZOS))
