"""PEBBLE: a reward that is learned from comparisons of the run's own episodes, with no success signal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vla_rl._settings.rewards import PreferenceRewardSettings
from vla_rl._support import ranks
from vla_rl._support.errors import UserError
from vla_rl.preferences import Comparisons, Labeller, Pebble, Segment, disagreement, train
from vla_rl.progress import FrameFeatures
from vla_rl.types import Episode

_CHAMPIONS = 3  # the best endings so far
_STEPS = 150  # after each iteration's labels
_LOGIT_SCALE = 4.0  # two bounded rewards alone could not put many endings in a clear order


class _Ending(NamedTuple):
    """An episode's last two moments."""

    features: Tensor  # [2, F]
    frames: Tensor  # uint8 [2, h, w, 3]
    hand: Tensor  # [2, 3]
    truth: Tensor  # [2]

    @classmethod
    def of(cls, episode: Episode) -> "_Ending":
        parts = [episode.trace["cues"][-1], _frames(episode)[-2:], episode.state[-2:, :3], episode.progress[-2:]]
        return cls(*map(torch.tensor, parts))

    @property
    def segment(self) -> Segment:
        return Segment(self.frames.numpy(), self.hand.numpy(), self.truth.numpy())


class _EndingWorth(Pebble):
    def returns(self, features: Tensor, actions: Tensor | None = None) -> Tensor:
        return _LOGIT_SCALE * self.values(features).sum(-1)


@dataclass(kw_only=True)
class PreferenceReward(PreferenceRewardSettings):
    """Pays, at an episode's end, the chance that its ending would be preferred to the best ones so far.

    Only endings are compared. A few hundred labels cannot value every frame, and a learner exploits the errors.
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
            self._method = _EndingWorth().eval()
        self._compared = torch.empty(0, 2, 2, FrameFeatures.width)
        self._preferences = torch.empty(0)
        self._asked = 0
        self._champions: list[_Ending] = []

    def judge(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Return the episodes with their outcomes hidden, and with the features around their last decision."""
        if not all(episode.images for episode in episodes):
            raise UserError("reward=pebble reads a camera, and this policy has none.")
        if len({episode.task for episode in episodes}) > 1:
            raise UserError("reward=pebble reads no instruction, so it learns one task. Give one as env.tasks.")
        if not self._features.is_fitted:
            self._features.fit(np.concatenate([_frames(episode) for episode in episodes]))
        judged = []
        for episode in episodes:
            cues = np.zeros((len(episode.steps), 2, FrameFeatures.width), np.float32)
            cues[-1:] = self._features(_frames(episode)[-2:]).numpy()
            judged.append(replace(episode, success=False, trace=episode.trace | {"cues": cues}))
        return judged

    def __call__(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        """Return rewards [T] for each episode."""
        return [self.relabel(episode.trace["cues"]) for episode in episodes]

    @torch.no_grad()
    def relabel(self, cues: np.ndarray) -> np.ndarray:
        """Return what decisions [N, 2, F] earn now. Before the first label, that is nothing."""
        rewards = np.zeros(len(cues), np.float32)
        if self._champions:
            is_last = cues.any((1, 2))
            worths = self._method.returns(torch.tensor(cues[is_last])).mean(0)
            rewards[is_last] = (worths - self._worths(self._champions).mean()).sigmoid().numpy()
        return rewards

    def update(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Ask about the new endings, and learn from all labels so far."""
        endings = [_Ending.of(episode) for episode in episodes if len(episode.steps)]
        rng = np.random.default_rng(self._asked)
        pairs = self._pairs_to_ask(endings, rng)[: min(self.labels, self.max_labels - self._asked)]
        for first, second in pairs:
            self._ask(first, second, episodes[0].instruction, rng)
        metrics: dict[str, float] = {"labels": len(self._preferences), "unparsed": self._labeller.unparsed}
        if not (pairs and len(self._preferences)):
            return metrics
        metrics["preference_loss"] = self._learn()
        contenders = self._champions + endings
        best = self._worths(contenders).argsort(descending=True)[:_CHAMPIONS]
        self._champions = [contenders[index] for index in best.tolist()]
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """Return the labels, the champions and the networks."""
        return {
            "compared": self._compared,
            "preferences": self._preferences,
            "asked": self._asked,
            "champions": [ending._asdict() for ending in self._champions],
            "features": self._features.state_dict(),
            "method": self._method.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        self._compared = state["compared"]
        self._preferences = state["preferences"]
        self._asked = state["asked"]
        self._champions = [_Ending(**ending) for ending in state["champions"]]
        self._features.load_state_dict(state["features"])
        self._method.load_state_dict(state["method"])

    @torch.no_grad()
    def _worths(self, endings: Sequence[_Ending]) -> Tensor:
        return self._method.returns(torch.stack([ending.features for ending in endings])).mean(0)

    @torch.no_grad()
    def _pairs_to_ask(self, endings: list[_Ending], rng: np.random.Generator) -> list[tuple[_Ending, _Ending]]:
        """Each new ending meets a champion, lest a first success go unasked. Then come the most disputed pairs."""
        everyone = self._champions + endings
        new = range(len(self._champions), len(everyone))
        challenges = [(int(rng.integers(new.start)), number) for number in new if self._champions]
        others = [pair for pair in combinations(range(len(everyone)), 2) if pair[1] in new and pair not in challenges]
        if others:
            returns = self._method.returns(torch.stack([ending.features for ending in everyone]))  # [E, N]
            doubts = disagreement(returns[:, torch.tensor(others)])
            others = [others[index] for index in doubts.argsort(descending=True).tolist()]
        return [(everyone[first], everyone[second]) for first, second in challenges + others]

    def _ask(self, first: _Ending, second: _Ending, instruction: str, rng: np.random.Generator) -> None:
        preference = self._labeller.compare(first.segment, second.segment, instruction, rng).preference
        self._asked += 1
        if preference is not None:
            self._compared = torch.cat([self._compared, torch.stack([first.features, second.features])[None]])
            self._preferences = torch.cat([self._preferences, torch.tensor([preference])])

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
