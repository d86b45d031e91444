"""The detector's examples: single frames of the plays, with their objects scattered anew, saved as users save them."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch.utils.data import Dataset

from vla_rl.progress._libero.detector import GRID, IMAGE_SIZE
from vla_rl.progress._libero.landmarks import CLASS_OF_KIND, CLASSES
from vla_rl.progress._libero.training.plays import chances
from vla_rl.sim.play import Play
from vla_rl.sim.survey import Survey, Truth, survey_of

BATCH_SIZE = 24
_LATE_SHARE = 0.3  # of the frames are from an episode's end, where success is decided
_LATE_STATES = 12
_JITTER = 0.008  # of the side, by which each edge of a frame may be cropped
_ACTIVE_WEIGHT = 3.0  # of the hand and of what it has moved


class Pictures(NamedTuple):
    """B frames, and the Q landmarks that can be seen in them."""

    frames: np.ndarray  # uint8 [B, size, size, 3]
    cameras: np.ndarray  # [B]
    rows: np.ndarray  # [Q]: each landmark's frame
    classes: np.ndarray  # [Q]
    weights: np.ndarray  # [Q]
    points: np.ndarray  # [Q, 2], in cells
    heights: np.ndarray  # [Q], in metres
    openings: np.ndarray  # [Q]
    held: np.ndarray  # [Q]
    ends: np.ndarray  # [Q, 2]
    rests_at: np.ndarray  # [Q, K]


class PictureBatches(Dataset):
    """A batch for each step of training, which depends only on the seed and the step."""

    def __init__(self, plays: Sequence[Play], seed: int) -> None:
        self._plays = plays
        self._chances = chances(plays)
        self._seed = seed
        projections = [survey_of(task).projection for task in dict.fromkeys(play.task for play in plays)]
        self.projections = np.unique(np.round(projections, 5), axis=0)

    def __getitem__(self, step: int) -> Pictures:
        rng = np.random.default_rng([self._seed, step])
        chosen = rng.choice(len(self._plays), BATCH_SIZE, p=self._chances)
        parts = [self._picture(self._plays[number], row, rng) for row, number in enumerate(chosen)]
        arrays = [np.concatenate(part) for part in zip(*parts, strict=True)]
        return Pictures(*(array.astype(np.float32) if array.dtype == float else array for array in arrays))

    def _picture(self, play: Play, row: int, rng: np.random.Generator) -> Pictures:
        survey = survey_of(play.task)
        earliest = max(len(play.states) - _LATE_STATES, 0) if rng.random() < _LATE_SHARE else 0
        qpos = play.states[rng.integers(earliest, len(play.states))]
        scattered = survey.scatter(qpos, play.fixtures, rng.choice([0, 0.4, 0.8]), rng)
        scattered = survey.move_joints(scattered, play.fixtures, 0.25, rng)
        truth = Truth(*(part[0] for part in survey.read(scattered[None], play.fixtures)))
        corners = np.array([0, 0, 1, 1]) + rng.uniform(0, rng.choice([0, _JITTER]), 4) * [1, 1, -1, -1]
        frame = _degraded(survey, scattered, play.fixtures, corners, rng)

        classes = np.array([CLASS_OF_KIND.get(landmark.kind, -1) for landmark in survey.landmarks])
        shown = (classes >= 0) & survey.visible(scattered, play.fixtures)
        projected = np.c_[truth.positions, np.ones(len(classes))] @ survey.projection.T
        points = (projected[:, :2] / projected[:, 2:] - corners[:2]) / (corners[2:] - corners[:2]) * GRID
        weights = np.ones(len(classes))
        weights[[0, *(survey.goals[goal].subject for goal in play.goals)]] = _ACTIVE_WEIGHT
        weights[truth.openings > 0.05] = _ACTIVE_WEIGHT
        ends, rests_at = _predicates(survey, truth, classes)
        labels = (classes, weights, points, truth.positions[:, 2], truth.openings, 1.0 * truth.held, ends, rests_at)
        camera = np.abs(self.projections - survey.projection).sum((1, 2)).argmin()
        return Pictures(frame[None], camera[None], np.full(shown.sum(), row), *(label[shown] for label in labels))


def _predicates(survey: Survey, truth: Truth, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ends = np.zeros((len(classes), 2))
    rests_at = np.zeros((len(classes), len(CLASSES)))
    for index in np.flatnonzero(truth.values == 1):
        subject, place, term = survey.goals[index]
        if subject == place:
            ends[subject, int(term["kind"] in ("close", "turnoff"))] = 1
        elif classes[place] >= 0:
            rests_at[subject, classes[place]] = 1
    return ends, rests_at


def _degraded(
    survey: Survey, qpos: np.ndarray, fixtures: np.ndarray, corners: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw a frame at some size, perhaps compress it, and return the part within `corners` at the detector's size."""
    size = int(rng.choice([64, 96, 128, 160, 224], p=[0.1, 0.05, 0.15, 0.25, 0.45]))
    image = Image.fromarray(survey.draw(qpos, fixtures, size))
    if size >= 128 and rng.random() < 0.6:
        compressed = io.BytesIO()
        image.save(compressed, "JPEG", quality=int(rng.integers(20, 80)))
        image = Image.open(compressed)
    resampling = Image.Resampling.BILINEAR if rng.random() < 0.5 else Image.Resampling.BICUBIC
    frame = np.asarray(image.resize((IMAGE_SIZE, IMAGE_SIZE), resampling, tuple(corners * size)))
    gain = rng.normal(1, 0.04) * rng.normal(1, 0.015, 3)
    return (frame * gain.astype(np.float32) + np.float32(rng.normal(0, 3))).clip(0, 255).astype(np.uint8)
