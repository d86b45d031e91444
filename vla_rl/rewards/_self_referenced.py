"""SRPO's reward, in which a batch's own successes are the reference for its failures."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import expit

from vla_rl._settings.rewards import SelfReferencedRewardSettings
from vla_rl.progress import success_centres
from vla_rl.rewards._outcome import at_the_end
from vla_rl.rewards._progress import ProgressReward
from vla_rl.types import Episode

_CURVE_POINTS = 16


@dataclass(kw_only=True)
class SelfReferencedReward(SelfReferencedRewardSettings, ProgressReward):
    """SRPO: 1 for a success. A failure earns up to `weight`, by its nearness to the same batch's successes.

    Nearness is between embeddings if the model has `embed(clip)`, and otherwise between progress curves.
    """

    audit_checks = ()  # it ranks failures within a batch, which the audit does not measure
    _shows_examples = False

    def __call__(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        """Return rewards [T] for each episode."""
        by_task = defaultdict(list)
        for index, episode in enumerate(episodes):
            by_task[episode.task].append(index)
        scores = np.array([float(episode.success) for episode in episodes])
        for rows in map(np.array, by_task.values()):
            succeeded = scores[rows] == 1
            if succeeded.any() and not succeeded.all():
                vectors = np.array([self._vector(episodes[row]) for row in rows])
                distances = cdist(vectors[~succeeded], success_centres(vectors[succeeded])).min(1)
                scores[rows[~succeeded]] = self.weight * nearness(distances)
        return [at_the_end(episode, score) for episode, score in zip(episodes, scores, strict=True)]

    def _judged(self, episode: Episode) -> Episode:
        assert self._judge
        return episode if self._judge.can_embed else super()._judged(episode)

    def _vector(self, episode: Episode) -> np.ndarray:
        if self._judge and self._judge.can_embed:
            return self._judge.embed(self._clip(episode.images, episode.instruction, episode.spec.seed))
        moments = len(episode.progress)
        return np.interp(np.linspace(0, moments - 1, _CURVE_POINTS), np.arange(moments), episode.progress)


def nearness(distances: np.ndarray) -> np.ndarray:
    """Return scores from near 1 for the nearest to near 0 for the farthest, or a half if they are all alike."""
    spread = np.ptp(distances)
    if spread < 1e-6:
        return np.full(len(distances), 0.5)
    return expit(10 * (0.5 - (distances - distances.min()) / spread))
