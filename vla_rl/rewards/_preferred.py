"""PEBBLE: a reward that is learned from comparisons of the run's own clips, with no success signal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl._settings.rewards import PreferenceRewardSettings
from vla_rl._support import ranks
from vla_rl._support.errors import UserError
from vla_rl.preferences import Comparisons, Labeller, Pebble, Segment, disagreement, train
from vla_rl.progress import FrameFeatures
from vla_rl.types import Episode

_LENGTH = 4  # moments in a clip
_CANDIDATES = 10  # pairs that are drawn for each one that is asked about
_STEPS = 100  # after each iteration's labels


@dataclass(kw_only=True)
class PreferenceReward(PreferenceRewardSettings):
    """Pays each rise in what the main camera's frame is worth. After each iteration, it asks about new pairs.

    A change in worth, unlike worth itself, gives a policy no reason to end an episode early or to draw it out.
    """

    needs_images = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if ranks.size() > 1:
            raise UserError("reward=pebble learns on one rank. Run it without torchrun.")
        self.reads_true_progress = self.labeller == "truth"
        self._labeller = Labeller(self)
        self._features = FrameFeatures()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self._method = Pebble().eval()
        self._compared = torch.empty(0, 2, _LENGTH, FrameFeatures.width)
        self._preferences = torch.empty(0)
        self._asked = 0

    def judge(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Return the episodes with their outcomes hidden, and with the features before and after each decision."""
        if not all(episode.images for episode in episodes):
            raise UserError("reward=pebble reads a camera, and this policy has none.")
        if not self._features.is_fitted:
            self._features.fit(np.concatenate([_frames(episode) for episode in episodes]))
        judged = []
        for episode in episodes:
            features = self._features(_frames(episode))
            cues = torch.stack([features[:-1], features[1:]], 1).numpy()
            judged.append(replace(episode, success=False, trace=episode.trace | {"cues": cues}))
        return judged

    def __call__(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        """Return rewards [T] for each episode."""
        return [self.relabel(episode.trace["cues"]) for episode in episodes]

    @torch.no_grad()
    def relabel(self, cues: np.ndarray) -> np.ndarray:
        """Return what decisions [N, 2, F] earn now. Before the first label, that is nothing."""
        before, after = self._method.values(torch.tensor(cues)).mean(0).unbind(1)
        return ((after - before) / 2 * bool(len(self._preferences))).numpy()

    def update(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Ask about the pairs on which the ensemble disagrees most, and learn from all labels so far."""
        count = min(self.labels, self.max_labels - self._asked)
        rng = np.random.default_rng(self._asked)
        candidates = _draw_pairs(episodes, _CANDIDATES * count, rng)
        if not candidates:
            return {"labels": len(self._preferences)}
        features = torch.stack([torch.stack([_clip_features(clip) for clip in pair]) for pair in candidates])
        with torch.no_grad():
            doubts = disagreement(self._method.values(features).sum(-1))
        for index in doubts.argsort(descending=True)[:count].tolist():
            first, second = (Segment(_frames(clip), clip.state[:, :3], clip.progress) for clip in candidates[index])
            preference = self._labeller.compare(first, second, candidates[index][0].instruction, rng).preference
            self._asked += 1
            if preference is not None:
                self._compared = torch.cat([self._compared, features[[index]]])
                self._preferences = torch.cat([self._preferences, torch.tensor([preference])])
        metrics: dict[str, float] = {"labels": len(self._preferences), "unparsed": self._labeller.unparsed}
        return metrics | {"preference_loss": self._learn()} if len(self._preferences) else metrics

    def state_dict(self) -> dict[str, Any]:
        """Return the labels and the networks."""
        labels = {"compared": self._compared, "preferences": self._preferences, "asked": self._asked}
        return labels | {"features": self._features.state_dict(), "method": self._method.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        self._compared = state["compared"]
        self._preferences = state["preferences"]
        self._asked = state["asked"]
        self._features.load_state_dict(state["features"])
        self._method.load_state_dict(state["method"])

    def _learn(self) -> float:
        clips = self._compared.flatten(0, 1)
        pairs = torch.arange(len(clips)).view(-1, 2)
        no_actions = clips[:, 1:, :0]
        with torch.random.fork_rng([]):
            torch.manual_seed(self._asked)
            data = Comparisons(clips, no_actions, pairs, self._preferences, torch.ones(len(pairs)))
            return train(self._method, data, _STEPS)


def _frames(episode: Episode) -> np.ndarray:
    return next(iter(episode.images.values()))


def _clip_features(clip: Episode) -> Tensor:
    cues = torch.tensor(clip.trace["cues"])
    return torch.cat([cues[:1, 0], cues[:, 1]])


def _draw_pairs(episodes: Sequence[Episode], count: int, rng: np.random.Generator) -> list[list[Episode]]:
    """Clips of one task. Half of the pairs are of the same time, since time alone would explain the others."""
    long_enough = [episode for episode in episodes if len(episode.state) >= _LENGTH]
    pairs = []
    for number in range(count if long_enough else 0):
        first = long_enough[rng.integers(len(long_enough))]
        alike = [episode for episode in long_enough if episode.instruction == first.instruction]
        both = (first, alike[rng.integers(len(alike))])
        starts = [int(rng.integers(len(episode.state) - _LENGTH + 1)) for episode in both]
        if number % 2:
            starts = [int(rng.integers(min(len(episode.state) for episode in both) - _LENGTH + 1))] * 2
        pairs.append([episode.part(start, start + _LENGTH - 1) for episode, start in zip(both, starts, strict=True)])
    return pairs
