"""Which of the tracked things an instruction means. Distances are in metres."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from vla_rl.progress._libero.instructions import DIRECTIONS, Goal, Reference
from vla_rl.progress._libero.landmarks import CLASSES, GROCERIES, LIDS, OBJECTS
from vla_rl.progress._libero.tracking import SURE, Track

Tracks = Mapping[int, list[Track]]  # by class

_TABLE_CENTRE = (-0.075, 0.0)  # as LIBERO-Spatial has it
_NEAR = 0.09  # from the table's centre, or from half way between two things
_NEXT_TO = (0.055, 0.16)  # LIBERO-Spatial has about 0.125
_ON_OBJECT = 0.055
_ON_FURNITURE = 0.12
_BELOW_SURFACE = 0.05
_SOFTNESS = 0.006
_SAME_THING = 0.045
_FAR_LESS_SURE = 0.7  # a ratio of confidences
# Half sizes along x and y. A place beside a thing is where the object would just touch it.
_HALF_SIZES = {
    "plate": (0.07, 0.07),
    "black bowl": (0.055, 0.055),
    "frying pan": (0.1, 0.1),
    "basket": (0.08, 0.08),
    "tray": (0.15, 0.09),
    "stove": (0.095, 0.095),
    "cabinet": (0.125, 0.11),
    "microwave": (0.17, 0.11),
    "caddy": (0.08, 0.21),
}
_USUAL_HALF_SIZE = (0.045, 0.045)


class Match(NamedTuple):
    """A thing that a reference may mean, and how well it fits the words at the clip's start, from 0 to 1."""

    name: str  # of its class
    track: Track
    fit: float = 1.0


def named_classes(goals: tuple[Goal, ...]) -> list[int]:
    """Return the classes that must be tracked for these goals: the hand first."""
    names = [name for goal in goals for part in (goal.subject, goal.place) for name in _names(part)]
    names += [LIDS[name] for name in names if name in LIDS]
    if set(names) & set(GROCERIES):
        names += GROCERIES
    return [0, *sorted({CLASSES.index(name) for name in names})]


def matches(reference: Reference, tracks: Tracks) -> list[Match]:
    """Return the one thing that the reference means, or all that it may mean. There are none if none is seen."""
    found = [
        Match(name, track, min(_early_confidence(track) / SURE, 1) ** 2)
        for name in reference.classes
        for track in tracks[CLASSES.index(name)]
        if track.is_seen and not (name in GROCERIES and _is_a_double(track, tracks))
    ]
    if not found:
        return []
    if reference.relation or reference.side == "centre":
        at_start, at_end = ([_miss(each.track, reference, tracks, frame) for each in found] for frame in (0, -1))
        runs_backwards = min(at_end) < 0 < min(at_start)
        best = int(np.argmin(at_end if runs_backwards else at_start))
        return [found[best]._replace(fit=found[best].fit * expit(-at_start[best] / _SOFTNESS))]
    starts = np.array([each.track.positions[0, :2] for each in found])
    if reference.side in DIRECTIONS:
        return [found[np.argmax(starts @ DIRECTIONS[reference.side])]]
    if reference.side == "middle":
        return [found[np.linalg.norm(starts - starts.mean(0), axis=1).argmin()]]
    return found


def zone_beside(place: Match, subject: Match, direction: str) -> Track:
    """Return a place on the table, to one side of where `place` stands."""
    sizes = [_HALF_SIZES.get(match.name, _USUAL_HALF_SIZE) for match in (place, subject)]
    centre = np.median(place.track.positions[:, :2], axis=0) + np.sum(sizes, 0) * DIRECTIONS[direction]
    return zone_at(centre, like=place.track)


def zone_at(centre: np.ndarray, like: Track) -> Track:
    """Return the track of a place [2] on the table, as long as `like`."""
    zone = Track(*map(np.zeros_like, like))
    zone.positions[:, :2] = centre
    return zone


def _names(reference: Reference) -> Iterator[str]:
    yield from reference.classes
    for anchor in reference.anchors:
        yield from _names(anchor)


def _early_confidence(track: Track) -> float:
    """What appears only late in a clip is most likely another thing, in a place where the detector rarely saw it."""
    return float(track.confidence[: len(track.confidence) // 6 + 1].max())


def _is_a_double(track: Track, tracks: Tracks) -> bool:
    """Return whether the track follows another grocery, of which the detector is far surer."""
    for other in (other for name in GROCERIES for other in tracks[CLASSES.index(name)]):
        distances = np.linalg.norm(other.positions - track.positions, axis=1)
        is_same = max(distances[0], np.median(distances)) < _SAME_THING
        if is_same and _early_confidence(track) < _FAR_LESS_SURE * _early_confidence(other):
            return True
    return False


def _fitting(found: list[Match]) -> list[Match]:
    return [each for each in found if each.fit > 0.5] or found


def _miss(track: Track, reference: Reference, tracks: Tracks, frame: int) -> float:
    """Return by how far a thing misses its description in a frame. It is negative if the thing fits."""
    position = track.positions[frame]
    if not reference.relation:
        return float(np.linalg.norm(position[:2] - _TABLE_CENTRE)) - _NEAR
    choices = itertools.product(*(_fitting(matches(anchor, tracks)) for anchor in reference.anchors))
    misses = [
        _miss_from(position - np.mean([each.track.positions[frame] for each in anchors], 0), reference, anchors[0].name)
        for anchors in choices
        if all(each.track is not track for each in anchors)
    ]
    return min(misses, default=1.0)


def _miss_from(offset: np.ndarray, reference: Reference, anchor: str) -> float:
    distance = float(np.linalg.norm(offset[:2]))
    if reference.relation == "between":
        return distance - _NEAR
    if reference.relation == "next to":
        nearest, farthest = _NEXT_TO
        return distance - farthest if distance > nearest else nearest - distance + 2 * _SOFTNESS
    if reference.relation in DIRECTIONS:
        return distance / 2 - float(offset[:2] @ DIRECTIONS[reference.relation])
    too_far = distance - (_ON_OBJECT if anchor in OBJECTS else _ON_FURNITURE)
    too_low = -offset[2] - _BELOW_SURFACE
    if anchor.endswith("drawer"):
        return max(too_far, too_low, offset[2])  # above its middle, a thing stands on the cabinet
    return max(too_far, too_low)
