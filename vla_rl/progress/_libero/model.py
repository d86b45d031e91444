"""`model=libero`: from a clip and an instruction to a curve and a verdict."""

from typing import NamedTuple

import numpy as np
import torch

from vla_rl._nn import shipped
from vla_rl._nn.devices import resolve_device
from vla_rl._settings.models import LiberoProgressSettings
from vla_rl._support.framing import Framing
from vla_rl._support.pixels import all_framed
from vla_rl.progress._base import BaseProgressModel
from vla_rl.progress._libero import doubts, grounding
from vla_rl.progress._libero.detector import IMAGE_SIZE
from vla_rl.progress._libero.instructions import DIRECTIONS, Goal, parse
from vla_rl.progress._libero.landmarks import CLASSES, LIDS
from vla_rl.progress._libero.networks import Networks
from vla_rl.progress._libero.reader import ZONE, Evidence
from vla_rl.progress._libero.tracking import SURE, Track, find_tracks
from vla_rl.progress._metrics import pair_score
from vla_rl.progress._pairwise.labels import shows_another_moment
from vla_rl.types import Clip

_FRAMING = Framing(IMAGE_SIZE, fit="stretch", filter="bilinear")
_SHUT_BELOW = 0.4  # of a lid's travel


class _Course(NamedTuple):
    """One goal in each frame."""

    holds: np.ndarray  # [T]: the chance
    progress: np.ndarray  # [T]: if it does not hold
    fit: float = 1.0  # of its things to their description

    @property
    def value(self) -> np.ndarray:
        return self.holds + (1 - self.holds) * self.progress


class _Verdict(NamedTuple):
    progress: np.ndarray
    success: float
    doubt: str | None


class LiberoProgress(BaseProgressModel):
    """`model=libero`: progress and success in upright videos from LIBERO's main camera, with no fitting.

    It finds the hand and the things that the instruction names in each frame, and judges by where they go. `folder`
    is for one that `scripts/reproduce libero-progress` made; the default comes with the package.
    """

    max_frames = 32
    image_size = IMAGE_SIZE
    cameras = ("agentview",)

    def __init__(self, folder: str | None = None, device: str = LiberoProgressSettings.device) -> None:
        networks = Networks.load(folder or shipped.folder(shipped.PROGRESS_MODEL))
        self.instructions = networks.instructions  # of the tasks that it was fitted on
        self._detector = networks.detector.to(resolve_device(device))
        self._reader = networks.reader.to(self._detector.projections.device)
        self._last: tuple[Clip, str, _Verdict] | None = None

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return [T]: the share of the task by which each frame is ahead of the first."""
        return self._verdict(clip, instruction).progress.copy()

    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """Return the probability that the clip ends with the task done."""
        return self._verdict(clip, instruction).success

    def pair_scores(self, clip: Clip, pairs: np.ndarray, instruction: str) -> np.ndarray:
        """Return scores [n] on VLAC's scale, for frame numbers [n, 2] (before, after)."""
        before, after = self.progress(clip, instruction)[np.asarray(pairs).T]
        return pair_score(before, after)

    def doubt(self, clip: Clip, instruction: str) -> str | None:
        """Return why its answers for this clip should not be trusted, if it sees a reason."""
        ends = _main_view(clip.take([0, -1]))
        return doubts.about_the_view(self._detector, ends) or self._verdict(clip, instruction).doubt

    def _verdict(self, clip: Clip, instruction: str) -> _Verdict:
        """Callers ask several things of one clip in a row, so the last verdict is kept."""
        last = self._last
        if last and last[0] is clip and last[1] == instruction:
            return last[2]
        verdict = self._judge(clip, instruction)
        self._last = (clip, instruction, verdict)
        return verdict

    def _judge(self, clip: Clip, instruction: str) -> _Verdict:
        goals = parse(instruction)
        tracks = find_tracks(self._detector, _main_view(clip), grounding.named_classes(goals))
        courses = [(goal, course) for goal in goals for course in self._courses(goal, tracks)]
        progress = _combined(courses)
        ahead = (progress - progress[0]) / max(1 - progress[[0, -1]].min(), 0.5)
        success = np.prod([course.holds[-1] * course.fit for _, course in courses])
        curve = np.where(shows_another_moment(clip), ahead.clip(-1, 1), 0.0)
        return _Verdict(curve, float(success), doubts.about_the_things(goals, tracks))

    def _courses(self, goal: Goal, tracks: grounding.Tracks) -> list[_Course]:
        """Return the goal's course, or two for "both". Of things that fit the words alike, the farthest along count."""
        hand = tracks[0][0]
        subjects = grounding.matches(goal.subject, tracks)
        places = grounding.matches(goal.place, tracks)
        courses = []
        for subject in subjects:
            others = [place for place in places if (place.track is subject.track) == (goal.place is goal.subject)]
            options = [self._course(goal.action, hand, subject, place, tracks) for place in others]
            courses += sorted(options, key=_promise)[-1:]
        wanted = 2 if goal.subject.side == "both" else 1
        nothing = _Course(np.zeros(len(hand.held)), np.zeros(len(hand.held)))
        return [*sorted(courses, key=_promise, reverse=True), nothing, nothing][:wanted]

    def _course(
        self, action: str, hand: Track, subject: grounding.Match, place: grounding.Match, tracks: grounding.Tracks
    ) -> _Course:
        if action in DIRECTIONS:
            evidence = Evidence("put", ZONE, hand, subject.track, grounding.zone_beside(place, subject, action))
        else:
            evidence = Evidence(action, CLASSES.index(place.name), hand, subject.track, place.track)
        course = self._read(evidence)._replace(fit=subject.fit * place.fit)
        if action != "put" or place.name not in LIDS:
            return course
        course = course._replace(holds=_kept_while_hidden(course.holds, subject.track))
        lid_class = CLASSES.index(LIDS[place.name])
        lid = tracks[lid_class][0]
        if lid.opening[0] > _SHUT_BELOW:
            return course
        # As in the simulator's progress, opening a lid that began shut is the first third.
        opened = np.minimum(self._read(Evidence("open", lid_class, hand, lid, lid)).value / 0.9, 1)
        return course._replace(progress=(opened + 2 * course.progress * (opened > 0.75)) / 3)

    @torch.no_grad()
    def _read(self, evidence: Evidence) -> _Course:
        holds, progress = self._reader([evidence])
        return _Course(holds[0].sigmoid().cpu().double().numpy(), progress[0].clamp(0, 1).cpu().double().numpy())


def resized(frames: np.ndarray) -> np.ndarray:
    """Return uint8 frames [T, h, w, 3] at the detector's size."""
    return np.ascontiguousarray(all_framed(frames, _FRAMING, "agentview"))  # torch takes no flipped view


def _main_view(clip: Clip) -> np.ndarray:
    return resized(clip.views.get("agentview", clip.frames))


def _kept_while_hidden(holds: np.ndarray, subject: Track) -> np.ndarray:
    """What has gone into a drawer or the microwave is there until it is seen again."""
    kept = holds.copy()
    for frame in np.flatnonzero(subject.confidence[1:] <= SURE) + 1:
        kept[frame] = max(kept[frame], kept[frame - 1])
    return kept


def _promise(course: _Course) -> float:
    return float(course.value[[0, -1]].max() + course.value.mean())


def _combined(courses: list[tuple[Goal, _Course]]) -> np.ndarray:
    """The simulator's rule: the mean over goals, where of the unmet ones only the farthest along counts."""
    unmet = []
    for goal, course in courses:
        share = 1 - course.holds
        for other, filling in courses:
            if (
                goal.action == "close"
                and other.action == "put"
                and LIDS.get(other.place.classes[0]) in goal.place.classes
            ):
                share = share * filling.holds  # shutting it is no progress before it is filled
        unmet.append(share * course.progress)
    return (sum(course.holds for _, course in courses) + np.max(unmet, 0)) / len(courses)
