"""TOPReward (arXiv 2602.19313): how likely a VLM finds it "True" that the video so far completes the task."""

import math
import threading
from typing import NamedTuple

import numpy as np

from vla_rl._settings.models import TOPRewardSettings
from vla_rl._support.errors import Unusable
from vla_rl.progress._sampling import even_frames
from vla_rl.progress._vlm.model import Numbers, VLMModel
from vla_rl.progress._vlm.prompts import builtin_template, escape_tags, fill, read_template
from vla_rl.progress._vlm.queries import Answer, Decoding, Query
from vla_rl.types import Clip

_MAX_PREFIX_FRAMES = 16  # a longer prefix is thinned to so many, as in the paper
_SUCCESS_PREFIXES = 3
_MAX_ALTERNATIVES = 20  # the most that OpenAI and vLLM list
_TOO_SMALL = -9999  # what servers write for a log-probability that they do not know
_TRUE = " True"


class _Scored(NamedTuple):
    clip: Clip
    instruction: str
    log_probs: np.ndarray


class _Latest(threading.local):
    """What each thread scored last, so that `success` need not ask again."""

    scored: _Scored | None = None


class TOPReward(VLMModel, TOPRewardSettings):
    """Takes one forward pass of a VLM for each prefix of the clip, and has no text to parse."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.new_turn and self.template is None:
            self._template = builtin_template("topreward_turn")
        else:
            self._template = read_template(self.template, "topreward", images=0, slots=["frames", "task"]).rstrip()
        self._latest = _Latest()
        self._connect()

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return [T]: the log-probability of True for each prefix, scaled to run from 0 to 1."""
        log_probs, problem = self._log_probs(clip, instruction, range(len(clip)))
        self._latest.scored = _Scored(clip, instruction, log_probs)
        if np.isnan(log_probs).all():
            raise Unusable(f"The VLM gave no probability for True: {problem}")
        return normalise(log_probs, self.min_span)

    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """Return the geometric mean of the probability of True over the last three prefixes.

        A prefix without a value is left out, but the whole clip must have one.
        """
        latest = self._latest.scored
        if latest is not None and latest.clip is clip and latest.instruction == instruction:
            log_probs = latest.log_probs[-_SUCCESS_PREFIXES:]
        else:
            log_probs = self._log_probs(clip, instruction, range(len(clip))[-_SUCCESS_PREFIXES:]).values
        if np.isnan(log_probs[-1]):
            return math.nan
        return float(np.exp(np.nanmean(log_probs)))

    def _log_probs(self, clip: Clip, instruction: str, last_frames: range) -> Numbers:
        in_process = self.endpoint is None
        alternatives = 1 if in_process else _MAX_ALTERNATIVES
        decoding = Decoding(open_ended=not self.new_turn, alternatives=alternatives, word=_TRUE)
        queries = []
        for last in last_frames:
            prefix = [clip.frames[frame] for frame in even_frames(last + 1, _MAX_PREFIX_FRAMES)]
            queries.append(Query(fill(self._template, frames=prefix, task=escape_tags(instruction)), decoding))
        return self._ask_numbers(queries, _exact_log_prob if in_process else _listed_log_prob)


def normalise(scores: np.ndarray, min_span: float) -> np.ndarray:
    """Return the scores' min-max. A range below `min_span` is not stretched: rounding noise must not be progress."""
    low = np.nanmin(scores)
    span = np.nanmax(scores) - low
    return (scores - low) / max(span, min_span)


def _exact_log_prob(answer: Answer) -> float:
    """In process, the token is reported however unlikely it is."""
    return next((log_prob for token, log_prob in _first_position(answer) if token == _TRUE), math.nan)


def _listed_log_prob(answer: Answer) -> float:
    """Of True with or without a space. NaN if the server did not list it."""
    listed = [log_prob for token, log_prob in _first_position(answer) if token.strip() == _TRUE.strip()]
    if not listed:
        return math.nan
    total = float(np.logaddexp.reduce(listed))
    return min(total, 0.0) if total > _TOO_SMALL else math.nan


def _first_position(answer: Answer) -> list[tuple[str, float]]:
    return answer.alternatives[0] if answer.alternatives else []
