"""The errors that the detector makes on goals that it was not trained on, added to tracks of goals that it was.

Without them the reader learns to trust it too much, and calls few successes of a new task done.
"""

import numpy as np

from vla_rl.progress._libero.tracking import SURE, Track

_UNFAMILIAR_SHARE = 0.5  # of the examples
_HEIGHT_METRES = 0.035  # the mean size of the error in an unfamiliar place
_FAMILIAR_METRES = 0.15  # from its start, over which a thing's error grows
_LOST_SHARE = 0.12
_FALSE_METRES = 0.1  # the spread of false sightings


def misperceived(hand: Track, subject: Track, eye: np.ndarray, rng: np.random.Generator) -> tuple[Track, Track]:
    """Return the tracks of the hand and of what it moves, perhaps with errors, for a camera at `eye` [3]."""
    if rng.random() < _UNFAMILIAR_SHARE:
        distance = np.linalg.norm(subject.positions - subject.positions[0], axis=1)
        error = rng.laplace(0, _HEIGHT_METRES) * np.minimum(distance / _FAMILIAR_METRES, 1)
        hand = _raised(hand, error * rng.uniform(0.2, 1), eye)
        subject = _raised(subject, error, eye)
        subject = subject._replace(rests_at=subject.rests_at * 10 ** rng.uniform(-4, -1))
    if rng.random() < _LOST_SHARE:
        subject = _lost(subject, rng)
    return hand, subject


def _raised(track: Track, metres: np.ndarray, eye: np.ndarray) -> Track:
    """A wrong height moves a thing along its ray: the picture fixes the rest."""
    rays = eye - track.positions
    return track._replace(positions=track.positions + rays * (metres / rays[:, 2])[:, None])


def _lost(track: Track, rng: np.random.Generator) -> Track:
    """From some late frame on, the thing is hidden, or something else is taken for it."""
    length = len(track.positions)
    onset = rng.integers(length * 2 // 3, length)
    lost = track.take(np.minimum(np.arange(length), onset - 1))
    lost.confidence[onset:] = 0
    if rng.random() < 0.4:
        lost.positions[onset:, :2] += rng.normal(0, _FALSE_METRES, 2)
        lost.positions[onset:, 2] = track.positions[0, 2]
        lost.confidence[onset:] = rng.uniform(0.1, SURE, length - onset)
        lost.held[onset:] = 0
        lost.rests_at[onset:] = 0
    return lost
