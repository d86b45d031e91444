"""From the detector's marks to the path of each landmark through a clip. Shapes: T frames, K classes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from vla_rl.progress._libero.detector import HEIGHT_UNIT, Detector, unproject

SURE = 0.5  # a confidence
_FRAMES_A_PASS = 16
_CELLS = 14  # of a class's most marked, that are asked
_INSTANCES = 3  # LIBERO has no more of one class
_SAME_CELLS = 0.6  # cells whose points lie this near have seen the same landmark
_APART_CELLS = 1.0  # and a second landmark lies at least this far from the first
_MOVE_METRES = 0.2  # a move this long costs as much as a factor of e in confidence
_MAX_MOVE_COST = 2.1  # so a track jumps anywhere for a confidence of 0.7
_HIDDEN_COST = 2.5


class Track(NamedTuple):
    """One landmark in each frame. While it is hidden, it stays where it was, with no confidence."""

    positions: np.ndarray  # [T, 3]: metres along the world's axes, with heights above the table
    confidence: np.ndarray  # [T]
    opening: np.ndarray  # [T]; this and the rest are as in `Description`, with chances for logits
    held: np.ndarray  # [T]
    ends: np.ndarray  # [T, 2]
    rests_at: np.ndarray  # [T, K]

    @property
    def is_seen(self) -> bool:
        """Whether the landmark seems to be in the scene at all."""
        return bool(np.mean(self.confidence > SURE) >= 0.1)

    def take(self, index: int | np.ndarray) -> "Track":
        """Index the first axis of every part: frames, or the landmarks of a `stacked` track."""
        return Track(*(part[index] for part in self))


def stacked(tracks: Sequence[Track]) -> Track:
    """Return one `Track`, each of whose parts has a new first axis."""
    return Track(*map(np.stack, zip(*tracks, strict=True)))


@torch.no_grad()
def find_tracks(detector: Detector, frames: np.ndarray, classes: Sequence[int]) -> dict[int, list[Track]]:
    """Return at least one track for each of `classes`, in uint8 frames [T, size, size, 3]."""
    device = detector.projections.device
    passes = [detector(part.to(device)) for part in torch.tensor(frames).split(_FRAMES_A_PASS)]
    features, marks, cameras = map(torch.cat, zip(*passes, strict=True))
    wanted = torch.tensor(classes, device=device)
    logits, cells = marks[:, wanted].topk(_CELLS)  # [T, classes, cells]
    rows = torch.arange(len(frames), device=device)[:, None, None].expand_as(cells)
    said = detector.describe(features, rows.flatten(), wanted[:, None].expand_as(cells).flatten(), cells.flatten())
    chances = torch.column_stack([said.held, said.ends, said.rests_at]).sigmoid()
    votes = torch.column_stack([said.point, said.height, said.opening, chances]).view(*cells.shape, -1)

    confidence, means = _clusters(logits.sigmoid(), votes)
    projection = detector.projections[cameras.sum(0).argmax()]
    positions = unproject(projection, means[..., :2], means[..., 2] * HEIGHT_UNIT)
    sightings = torch.cat([positions, confidence[..., None], means[..., 3:]], -1).cpu().numpy()
    return {number: _link(sightings[:, index]) for index, number in enumerate(classes)}


def _clusters(marks: Tensor, votes: Tensor) -> tuple[Tensor, Tensor]:
    """Gather the cells' votes [..., cells, F] around the surest. Return each group's confidence and its mean."""
    confidences = []
    means = []
    for _ in range(_INSTANCES):
        confidence, surest = marks.max(-1, keepdim=True)
        distances = (votes[..., :2] - votes[..., :2].take_along_dim(surest[..., None], -2)).norm(dim=-1)
        weights = (marks + 1e-9) * (distances < _SAME_CELLS)
        means.append((weights[..., None] * votes).sum(-2) / weights.sum(-1, keepdim=True))
        confidences.append(confidence)
        marks = marks * (distances > _APART_CELLS)
    return torch.cat(confidences, -1), torch.stack(means, -2)


def _link(sightings: np.ndarray) -> list[Track]:
    """Join one class's sightings [T, instances, F] into tracks, forward and back from a frame that shows them all."""
    counts = (sightings[..., 3] > SURE).sum(1)
    count = max(int(np.quantile(counts, 0.75, method="lower")), 1)
    anchor = int(np.argmax(counts >= count)) if counts.any() else int(sightings[:, 0, 3].argmax())
    linked = np.empty((len(sightings), count, sightings.shape[2]), np.float32)
    linked[anchor] = sightings[anchor, :count]
    for frame in range(anchor + 1, len(sightings)):
        linked[frame] = _follow(linked[frame - 1], sightings[frame])
    for frame in reversed(range(anchor)):
        linked[frame] = _follow(linked[frame + 1], sightings[frame])
    by_track = linked.swapaxes(0, 1)
    return [Track(each[:, :3], each[:, 3], each[:, 4], each[:, 5], each[:, 6:8], each[:, 8:]) for each in by_track]


def _follow(before: np.ndarray, sightings: np.ndarray) -> np.ndarray:
    """Give each track the sighting that is surest and nearest, or none."""
    moves = np.linalg.norm(before[:, None, :3] - sightings[:, :3], axis=-1)
    costs = np.minimum(moves / _MOVE_METRES, _MAX_MOVE_COST) + 0.1 * moves - np.log(sightings[:, 3] + 1e-6)
    _, chosen = linear_sum_assignment(np.c_[costs, np.full((len(before), len(before)), _HIDDEN_COST)])
    after = before.copy()
    after[:, 3] = 0
    is_seen = chosen < len(sightings)
    after[is_seen] = sightings[chosen[is_seen]]
    return after
