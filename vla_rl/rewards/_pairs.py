"""VLAC's reward, in which the model also decides when the task is done."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vla_rl._settings.rewards import PairRewardSettings
from vla_rl.progress import even_frames, pair_score
from vla_rl.rewards._outcome import at_the_end
from vla_rl.rewards._progress import ProgressReward
from vla_rl.types import Clip, Episode

_NEARLY_DONE = 0.5  # the done signal is asked only of frames that have come this far


@dataclass(kw_only=True)
class PairReward(PairRewardSettings, ProgressReward):
    """VLAC: each step's pair score, and 1 when the model says done. The simulator's success is never read."""

    audit_checks = (
        *ProgressReward.audit_checks,
        "success_auroc",
        "false_successes",
        "found_successes",
        "pair_reward_a_loop",
    )

    def __call__(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        """Return rewards [T] for each episode."""
        rewards = []
        for episode in episodes:
            scores = pair_score(episode.progress[:-1], episode.progress[1:])
            weight = 0 if self.gated and not episode.success else self.weight
            rewards.append(at_the_end(episode, episode.success) + weight * scores)
        return rewards

    def is_done(self, images: dict[str, np.ndarray], instruction: str) -> bool:
        """Return whether an episode that is under way is done, from each camera's frames so far."""
        assert self._judge
        clip = self._clip(images, instruction, 0)
        clip = clip.take(even_frames(len(clip), self._judge.max_frames))
        return self._done_at_last(clip, instruction, self._judge.progress(clip, instruction))

    def _judged(self, episode: Episode) -> Episode:
        """The episode ends where the model first says done. If it never does, the end counts as a time limit."""
        episode = super()._judged(episode)
        clip = self._clip(episode.images, episode.instruction, episode.spec.seed)
        for end in range(1, len(clip)):
            if self._done_at_last(clip, episode.instruction, episode.progress[: end + 1]):
                return replace(episode.until(end), success=True)
        return replace(episode, success=False)

    def _done_at_last(self, clip: Clip, instruction: str, progress: np.ndarray) -> bool:
        """Return whether the task is done at the last frame that `progress` covers."""
        assert self._judge
        if np.isnan(progress[-1]) or progress[-1] < _NEARLY_DONE:
            return False
        frames = even_frames(len(progress), self._judge.max_frames)
        done = self._judge.success(clip.take(frames), instruction, progress[frames])
        return done >= self.done_threshold  # false for NaN: no answer is not a yes
