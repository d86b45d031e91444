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
from vla_rl.progress._libero.tracking import Track

ZONE = len(CLASSES)  # the class of a place on the table, which nothing marks
ACTIONS = ("put", *JOINT_ACTIONS)
_FEATURES = 51
_WIDTH = 96


class Evidence(NamedTuple):
    """All that the reader sees of one goal. For a joint, `subject` and `place` are the same."""

    action: str
    place_class: int
    hand: Track
    subject: Track
    place: Track

    def features(self) -> np.ndarray:
        """Return float32 [T, F], each about 1 in size."""
        hand, subject, place = self.hand, self.subject, self.place
        to_place = place.positions - subject.positions
        to_subject = subject.positions - hand.positions
        hand_to_place = place.positions - hand.positions
        moved = subject.positions - subject.positions[0]
        gap = np.linalg.norm(to_place[:, :2], axis=1)
        lengths = [gap, np.linalg.norm(to_subject, axis=1), np.linalg.norm(hand_to_place[:, :2], axis=1)]
        offsets = np.column_stack([to_place, to_subject, hand_to_place, moved, *lengths])
        rests_there = np.pad(subject.rests_at, ((0, 0), (0, 1)))[:, self.place_class]
        chances = np.column_stack([subject.held, rests_there, place.ends])
        columns = [
            offsets / 0.2,
            np.tanh(offsets / 0.04),
            np.minimum(gap[:, None] / np.maximum(gap[[0, -1]], 0.1), 2),  # the clip may run either way
            np.column_stack([subject.positions[:, 2], hand.positions[:, 2]]) / 0.2,
            np.column_stack([hand.confidence, subject.confidence, place.confidence]),
            np.column_stack([hand.opening, place.opening, place.opening - place.opening[0]]) * 2,
            np.column_stack([np.tanh(10 * place.opening), place.opening - place.opening[-1], place.held]),
            chances,
            np.log(chances + 1e-3) / 4,
        ]
        return np.column_stack(columns).astype(np.float32)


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
        features = torch.tensor(np.stack([goal.features() for goal in goals]), device=device)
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
