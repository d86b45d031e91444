"""The episodes that a model was fitted on, known by what they show: a copy may be renamed, resized or compressed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from vla_rl._support.errors import Unusable

if TYPE_CHECKING:
    from vla_rl.data import Recording

_MOMENTS = (0.25, 0.5, 0.75, 1.0)  # of an episode's length. Episodes of one scene often begin alike
_SIDE = 16
_READ_SIZE = 64
# Grey levels, in any cell. Compressed copies differ by up to 9, and two scripted episodes of a task by 15 or more.
_TOLERANCE = 12
# A correlation of thumbnails' detail. Other episodes of a scene had 0.54 or more, and other scenes 0.22 or less.
_MIN_LIKENESS = 0.3
_DETAIL_CELLS = 5  # broader shading is alike in most scenes, as that of a light table under a dark wall


class FittedEpisodes(NamedTuple):
    """The lengths of N episodes, and a few tiny grey frames from the main camera of each."""

    lengths: np.ndarray  # int64 [N]
    thumbnails: np.ndarray  # uint8 [N, moments, side, side]

    @classmethod
    def of(cls, recordings: Iterable[Recording], advance: Callable[[], None] = lambda: None) -> FittedEpisodes:
        """Return those of the recordings that can be read."""
        lengths = []
        thumbnails = []
        for recording in recordings:
            with suppress(Unusable):
                thumbnails.append(_thumbnails(recording))
                lengths.append(recording.length)
            advance()
        shape = (-1, len(_MOMENTS), _SIDE, _SIDE)
        return cls(np.array(lengths, np.int64), np.array(thumbnails, np.uint8).reshape(shape))

    def includes(self, recording: Recording) -> bool:
        """Return whether one of the episodes is as long as this one, and looks the same."""
        try:
            as_long = self.thumbnails[self.lengths == recording.length]
            if not len(as_long):
                return False
            differences = as_long.astype(float) - _thumbnails(recording)
        except Unusable:
            return False
        differences -= differences.mean((1, 2, 3), keepdims=True)  # an encoder may shift the brightness
        return bool(np.abs(differences).max((1, 2, 3)).min() <= _TOLERANCE)

    def resembles(self, frames: np.ndarray) -> bool:
        """Return whether most of these frames [T, h, w, 3] look somewhat like one of the episodes."""
        correlations = _unit_vectors(_shrunk(frames)) @ _unit_vectors(self.thumbnails).T
        return not correlations.size or bool(np.median(correlations.max(1)) >= _MIN_LIKENESS)


def _unit_vectors(thumbnails: np.ndarray) -> np.ndarray:
    from scipy.ndimage import uniform_filter

    grey = thumbnails.reshape(-1, _SIDE, _SIDE).astype(float)
    vectors = (grey - uniform_filter(grey, (1, _DETAIL_CELLS, _DETAIL_CELLS))).reshape(-1, _SIDE * _SIDE)
    vectors -= vectors.mean(1, keepdims=True)
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9)


def _thumbnails(recording: Recording) -> np.ndarray:
    if not recording.cameras:
        raise Unusable(f"{recording.name} has no camera.")
    moments = np.round(np.multiply(_MOMENTS, recording.length - 1)).astype(int)
    return _shrunk(recording.frames(recording.cameras[0], moments, _READ_SIZE))


def _shrunk(frames: np.ndarray) -> np.ndarray:
    grey = [Image.fromarray(frame).convert("L") for frame in frames]
    return np.array([image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR) for image in grey])
