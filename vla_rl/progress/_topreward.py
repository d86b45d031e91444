"""TOPReward (arXiv 2602.19313): how likely a VLM finds it "True" that the video so far completes the task."""

import math
import threading
from dataclasses import dataclass

import numpy as np

from vla_rl._support.errors import Unusable, UserError, check_count, check_flag, check_number
from vla_rl.progress._prompts import Answer, Query, Settings, as_text, builtin, fill, read_template
from vla_rl.progress._sampling import evenly
from vla_rl.progress._vlm import VLMModel
from vla_rl.types import Clip

PREFIX_FRAMES = 16  # a longer prefix is thinned to so many, as in the paper


def normalise(scores: np.ndarray, min_span: float) -> np.ndarray:
    """Min-max, except that a range below `min_span` is not stretched: rounding noise must not become progress."""
    low, high = np.nanmin(scores), np.nanmax(scores)
    return (scores - low) / max(high - low, min_span)


def log_true(answer: Answer) -> float:
    """The log-probability that the answer begins with True; NaN if the server did not list that token."""
    found = [p for step in answer.alternatives[:1] for token, p in step if token.strip() == "True"]
    total = np.logaddexp.reduce(found) if found else math.nan
    return min(float(total), 0.0) if total > -9999 else math.nan  # servers write -9999 for "too small to say"


def _log_continuation(answer: Answer) -> float:
    return next((p for token, p in answer.alternatives[0] if token == " True"), math.nan)


@dataclass(kw_only=True, eq=False)
class TOPReward(VLMModel):
    """One forward pass for each prefix of the clip, and nothing to parse."""

    vlm: str = "Qwen/Qwen3-VL-8B-Instruct"
    max_frames: int = 16
    image_size: int | None = 448
    min_span: float = 0.5
    new_turn: bool = False
    template: str | None = None

    def __post_init__(self) -> None:
        check_count("max_frames", self.max_frames, low=2)
        if self.image_size is not None:
            check_count("image_size", self.image_size)
        check_number("min_span", self.min_span, low=1e-6)
        check_flag("new_turn", self.new_turn)
        if self.new_turn and self.endpoint is None:
            raise UserError("new_turn is only for endpoints that cannot continue a text. Leave it out.")
        self._template = read_template(self.template, "topreward", images=0, slots=["frames", "task"]).rstrip()
        if self.new_turn and self.template is None:
            self._template = builtin("topreward_turn")
        self._last = threading.local()
        super().__post_init__()

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        scores, cause = self._scores(clip, instruction, range(len(clip)))
        self._last.scored = clip, instruction, scores
        if np.isnan(scores).all():
            raise Unusable(f"The VLM gave no probability for True: {cause}")
        return normalise(scores, self.min_span)

    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """The geometric mean of the probability of True over the last three prefixes."""
        scored, text, scores = getattr(self._last, "scored", (None, "", np.empty(0)))
        if scored is not clip or text != instruction:
            scores, _ = self._scores(clip, instruction, range(len(clip))[-3:])
        return float(np.exp(np.mean(scores[-3:])))

    def _scores(self, clip: Clip, instruction: str, ends: range) -> tuple[np.ndarray, str]:
        local = self.endpoint is None
        # 20 is the most that OpenAI and vLLM list.
        settings = Settings(open_ended=not self.new_turn, alternatives=1 if local else 20, word=" True")
        queries = []
        for end in ends:
            shown = evenly(end + 1, PREFIX_FRAMES)
            prompt = fill(self._template, frames=[clip.frames[t] for t in shown], task=as_text(instruction))
            queries.append(Query(prompt, settings))
        return self._numbers(queries, _log_continuation if local else log_true)
