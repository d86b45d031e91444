"""The labellers that are not people: the simulator's truth, and a VLM. Either may vote, as in PRIMT."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vla_rl._settings.preferences import LabellerSettings
from vla_rl._support.errors import UserError
from vla_rl.preferences._store import Segment
from vla_rl.progress import Helper

_TIE = 0.02  # in mean progress
_ANSWERS = {"a": 1.0, "b": 0.0, "same": 0.5}
# For more, and for less, of the hand's x, y, height and speed.
_COMMENTS = (
    ("Come closer to the camera.", "Stay further from the camera."),
    ("Go further to the right.", "Go further to the left."),
    ("Hold the hand higher.", "Hold the hand lower."),
    ("Move faster.", "Move more slowly."),
)


class Verdict(NamedTuple):
    """What a labeller makes of two clips."""

    preference: float | None  # 1 for the first, 0 for the second, 0.5 for neither; None for no answer
    confidence: float = 1.0
    comment: str = ""


class Labeller:
    """Compares two clips of one task."""

    def __init__(self, settings: LabellerSettings) -> None:
        self._settings = settings
        self._helper = Helper.of(settings) if settings.labeller == "vlm" else None

    @property
    def unparsed(self) -> int:
        """How many of the VLM's answers could not be read."""
        return self._helper.usage["unparsed"] if self._helper else 0

    def compare(self, first: Segment, second: Segment, instruction: str, rng: np.random.Generator) -> Verdict:
        """Return the majority's verdict. The truth also says in words how the better clip's motion differs."""
        if self._helper:
            return majority([self._ask(first, second, instruction, vote) for vote in range(self._settings.votes)])
        lead = first.truth.mean() - second.truth.mean()
        if np.isnan(lead):
            raise UserError("labeller=truth needs episodes from the simulator. Use labeller=person or vlm.")
        if abs(lead) < _TIE:
            return Verdict(0.5)
        turned = rng.random(self._settings.votes) < self._settings.wrong
        verdict = majority([float((lead > 0) != each) for each in turned])
        better, worse = (first, second) if verdict.preference else (second, first)
        return verdict._replace(comment=_comment(better, worse))

    def _ask(self, first: Segment, second: Segment, instruction: str, vote: int) -> float | None:
        """In both orders, since a VLM tends to favour a place. Answers that disagree count as none."""
        assert self._helper
        answers = [
            self._helper.ask("preference", read_choice, [*a[[0, -1]], *b[[0, -1]]], seed=vote, task=instruction)
            for a, b in ((first.frames, second.frames), (second.frames, first.frames))
        ]
        forward, backward = answers
        return forward if forward is not None and backward == 1 - forward else None


def read_choice(text: str) -> float:
    """Return the preference that an answer of one word states."""
    words = [word for word in re.findall(r"[a-z]+", text.lower()) if word not in ("clip", "answer")]
    if len(words) != 1 or words[0] not in _ANSWERS:
        raise ValueError("Answer with one word: A, B or same.")
    return _ANSWERS[words[0]]


def majority(votes: Sequence[float | None], stated_confidence: float = 1.0) -> Verdict:
    """Return what more than half of the votes say. Its confidence is the mean of their share and the stated one."""
    ((winner, count),) = Counter(votes).most_common(1)
    if winner is None or 2 * count <= len(votes):
        return Verdict(None)
    return Verdict(winner, (stated_confidence + count / len(votes)) / 2)


def _comment(better: Segment, worse: Segment) -> str:
    def measures(clip: Segment) -> np.ndarray:
        return np.append(clip.hand.mean(0), np.linalg.norm(np.diff(clip.hand, axis=0), axis=1).sum())  # all in metres

    differences = measures(better) - measures(worse)
    largest = np.abs(differences).argmax()
    return _COMMENTS[largest][int(differences[largest] < 0)] if differences.any() else ""
