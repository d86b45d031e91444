"""The reader: a small recurrent network that turns the tracks of one goal's things into that goal's progress.

It is not told which object is moved, and it sees little but where things are from each other. So what it learns of
one goal holds for others. Shapes: B goals, T frames.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl.progress._libero.instructions import JOINT_ACTIONS
from vla_rl.progress._libero.landmarks import CLASSES
from vla_rl.progress._libero.tracking import SURE, Track, stacked

ZONE = len(CLASSES)  # the class of a place on the table, which nothing marks
ACTIONS = ("put", *JOINT_ACTIONS)
_FEATURES = 78
_WIDTH = 96


class Evidence(NamedTuple):
    """All that the reader sees of one goal. For a joint, `subject` and `place` are the same."""

    action: str
    place_class: int
    hand: Track
    subject: Track
    place: Track

    @property
    def rests_there(self) -> np.ndarray:
        """[T]: the detector's own chance that the subject is on or in something of the place's class."""
        if self.place_class == ZONE:
            return np.zeros_like(self.subject.held)
        return self.subject.rests_at[:, self.place_class]


class Reader(nn.Module):
    """It reads in both directions, since what happens later shows what was hidden before."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Linear(_FEATURES, _WIDTH)
        self.actions = nn.Embedding(len(ACTIONS), _WIDTH)
        self.places = nn.Embedding(ZONE + 1, _WIDTH)
        self.frame = nn.Sequential(nn.GELU(), nn.Linear(_WIDTH, _WIDTH), nn.GELU())
        self.memory = nn.GRU(_WIDTH, _WIDTH // 2, batch_first=True, bidirectional=True)
        self.answer = nn.Sequential(nn.Linear(2 * _WIDTH, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, 2))
        nn.init.zeros_(self.actions.weight)
        nn.init.zeros_(self.places.weight)

    def forward(self, goals: list[Evidence]) -> tuple[Tensor, Tensor]:
        """Return the logit [B, T] that each goal holds, and its progress [B, T] if it does not."""
        device = self.features.weight.device
        features = torch.tensor(_features(goals), device=device)
        actions = torch.tensor([ACTIONS.index(goal.action) for goal in goals], device=device)
        places = torch.tensor([goal.place_class for goal in goals], device=device)
        if self.training:  # so that a place with few examples is judged as others are
            features = features + 0.02 * torch.randn_like(features)
            known = torch.rand(len(goals), 1) > 0.2
        else:
            known = torch.ones(1, device=device)
        kinds = self.actions(actions) + known * self.places(places)
        frames = self.frame(self.features(features) + kinds[:, None])
        holds, progress = self.answer(torch.cat([frames, self.memory(frames)[0]], -1)).unbind(-1)
        return holds, 0.3 + 0.3 * progress


def _features(goals: list[Evidence]) -> np.ndarray:
    """Return float32 [B, T, F], each about 1 in size."""
    hand = stacked([goal.hand for goal in goals])
    subject = stacked([goal.subject for goal in goals])
    place = stacked([goal.place for goal in goals])
    rests_there = np.stack([goal.rests_there for goal in goals])
    to_place = place.positions - subject.positions
    to_subject = subject.positions - hand.positions
    hand_to_place = place.positions - hand.positions
    moved = subject.positions - subject.positions[:, :1]

    # A subject that is hidden, or badly seen, may have stayed, or have gone with its place or with the hand.
    is_sure = subject.confidence > SURE
    last_sure = _latest(is_sure)
    is_held = _at(subject.held, last_sure) > 0.5
    was_held = np.c_[np.zeros(len(goals), bool), is_held[:, :-1]]
    grasped = _latest(is_sure & ~(is_held & was_held))
    if_left = place.positions - _at(subject.positions, last_sure)
    if_contained = _at(to_place, last_sure)
    if_carried = hand_to_place - _at(to_subject, grasped)

    ways_to_place = (to_place, hand_to_place, if_left, if_contained, if_carried)
    gaps = [np.linalg.norm(way[..., :2], axis=-1) for way in ways_to_place]
    offsets = np.dstack([*ways_to_place, to_subject, moved, *gaps, np.linalg.norm(to_subject, axis=-1)])
    chances = np.dstack([subject.held, rests_there, _at(rests_there, last_sure), place.ends])
    opening = place.opening
    columns = [
        offsets / 0.2,
        np.tanh(offsets / 0.04),
        np.minimum(gaps[0][..., None] / np.maximum(gaps[0][:, None, [0, -1]], 0.1), 2),  # the clip may run either way
        np.dstack([subject.positions[..., 2], hand.positions[..., 2]]) / 0.2,
        np.dstack([hand.confidence, subject.confidence, place.confidence, is_held]),
        np.dstack([hand.opening, opening, opening - opening[:, :1]]) * 2,
        np.dstack([np.tanh(10 * opening), opening - opening[:, -1:], place.held]),
        chances,
        np.log(chances + 1e-3) / 4,
    ]
    return np.dstack(columns).astype(np.float32)


def _latest(condition: np.ndarray) -> np.ndarray:
    """Return [B, T]: the last frame so far in which `condition` held, or the first frame."""
    return np.maximum.accumulate(condition * np.arange(condition.shape[1]), axis=1)


def _at(values: np.ndarray, frames: np.ndarray) -> np.ndarray:
    return values[np.arange(len(values))[:, None], frames]
