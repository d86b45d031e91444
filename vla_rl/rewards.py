"""Rewards for finished episodes: success alone, or success and a progress model's judgement.

A reward with a `model` works in two steps. `judge` replaces the simulator's progress with the model's, and then a
call turns progress into rewards. Without a model, the simulator's truth is used as it is.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import expit

from vla_rl._support.errors import Unusable, UserError, check_count, check_flag, check_number
from vla_rl.progress import Episodes, Judge, Truth, evenly, pair_score, success_centres
from vla_rl.protocols import ProgressModel
from vla_rl.types import Clip, Episode, Example

__all__ = ["EnvReward", "MilestoneReward", "PairReward", "SelfReferencedReward", "ShapedReward", "SuccessReward"]

_NEARLY_DONE = 0.5  # the done signal is asked only of frames that have come this far
_CURVE_POINTS = 16


@dataclass(kw_only=True)
class SuccessReward:
    """`scale` for the decision that succeeds."""

    scale: float = 1.0

    def __post_init__(self) -> None:
        check_number("reward.scale", self.scale)

    def __call__(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        return [_at_the_end(episode, self.scale * episode.success) for episode in episodes]


@dataclass(kw_only=True)
class EnvReward(SuccessReward):
    """`scale` times the environment's own. LIBERO's is success alone."""

    def __call__(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        return [self.scale * np.asarray(episode.rewards) for episode in episodes]


@dataclass(kw_only=True)
class _ProgressReward:
    model: ProgressModel | None = None
    examples: str | os.PathLike | None = None  # successful episodes, for a model that takes some
    weight: float = 1.0

    # The audit's checks that this use of a model rests on.
    _needs: ClassVar[tuple[str, ...]] = ("usable_answers", "voc", "truth_correlation", "ranking_auroc")

    def __post_init__(self) -> None:
        check_number("reward.weight", self.weight)
        self.model = None if isinstance(self.model, Truth) else self.model  # it is what episodes already hold
        self._judge = None if self.model is None else Judge(self.model)
        self._examples: dict[str, tuple[Example, ...]] = {}
        takes_examples = bool(self._judge and self._judge.shots and self._needs)
        if takes_examples != bool(self.examples):
            remedy = "Give reward.examples=PATH." if takes_examples else "Leave out reward.examples."
            raise UserError(f"This reward's model takes {'' if takes_examples else 'no '}example episodes. {remedy}")
        self._source = Episodes(self.examples) if self.examples else None

    def judge(self, episodes: Sequence[Episode]) -> list[Episode | None]:
        """None for an episode that the model could not score in full. It must be left out, not given nothing."""
        if self._judge is None:
            return list(episodes)

        def work(episode: Episode) -> Episode | None:
            try:
                return self._judged(episode)
            except Unusable:
                return None

        return list(self._judge.map(work, episodes))

    def _judged(self, episode: Episode) -> Episode:
        assert self._judge
        clip = self._clip(episode.images, episode.instruction, episode.spec.seed)
        frames = evenly(len(clip), self._judge.max_frames)
        curve = self._judge.progress(clip.take(frames), episode.instruction)
        if np.isnan(curve).any():
            raise Unusable("A frame has no value.")
        return replace(episode, progress=np.interp(np.arange(len(clip)), frames, curve))

    def _clip(self, images: dict[str, np.ndarray], instruction: str, seed: int) -> Clip:
        assert self._judge
        if self._source and instruction not in self._examples:
            self._examples[instruction] = self._source.examples(instruction, self._judge, 0)
        views = {camera: images[camera] for camera in self._judge.choose_cameras(list(images))}
        return Clip(views, self._examples.get(instruction, ()), seed % 2**32)


@dataclass(kw_only=True)
class ShapedReward(_ProgressReward):
    """Robo-Dopamine: success, plus the discounted change in progress. The best policy stays the best."""

    _needs = (*_ProgressReward._needs, "frozen_range", "gain_a_loop")

    def bind(self, algorithm: Any) -> None:
        if not hasattr(algorithm, "gamma"):
            raise UserError(
                "Invariant shaping cannot help GRPO: it adds the same amount to every return in a group, so no "
                "advantage changes. Use algorithm=ppo, or reward=milestones."
            )
        self._gamma = algorithm.gamma

    def __call__(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        return [
            _at_the_end(episode, episode.success)
            + self.weight * shaping(episode.progress, self._gamma, episode.terminal)
            for episode in episodes
        ]


@dataclass(kw_only=True)
class MilestoneReward(_ProgressReward):
    """VLA-RL: success, plus each new best of progress, paid once. Ground regained pays nothing."""

    milestones: int | None = None  # evenly spaced; None pays every new best, however small
    gated: bool = False  # pay for progress only in episodes that succeed

    _needs = (*_ProgressReward._needs, "frozen_range", "gain_a_loop")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("reward.milestones", 1 if self.milestones is None else self.milestones)
        check_flag("reward.gated", self.gated)

    def __call__(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        rewards = []
        for episode in episodes:
            best = np.maximum.accumulate(episode.progress)
            best = np.floor(best * self.milestones + 1e-9) / self.milestones if self.milestones else best
            weight = self.weight * (episode.success or not self.gated)
            rewards.append(_at_the_end(episode, episode.success) + weight * np.diff(best))
        return rewards


@dataclass(kw_only=True)
class PairReward(_ProgressReward):
    """VLAC: each step's pair score, and 1 when the model says done. The simulator's success is never read."""

    done_threshold: float = 0.9
    gated: bool = False

    _needs = (*_ProgressReward._needs, "success_auroc", "false_successes", "found_successes", "pair_reward_a_loop")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("reward.done_threshold", self.done_threshold, 0, 1)
        check_flag("reward.gated", self.gated)

    def __call__(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        rewards = []
        for episode in episodes:
            scores = pair_score(episode.progress[:-1], episode.progress[1:])
            weight = self.weight * (episode.success or not self.gated)
            rewards.append(_at_the_end(episode, episode.success) + weight * scores)
        return rewards

    def _judged(self, episode: Episode) -> Episode:
        """The episode ends where the model first says done. If it never does, the end counts as a time limit."""
        episode, clip = super()._judged(episode), self._clip(episode.images, episode.instruction, episode.spec.seed)
        for end in range(1, len(clip)):
            if self._is_done(clip, episode.instruction, episode.progress[: end + 1]):
                return replace(episode.until(end), success=True)
        return replace(episode, success=False)

    def _done_now(self, images: dict[str, np.ndarray], instruction: str) -> bool:
        """For an episode that is under way, on an arm."""
        assert self._judge
        clip = self._clip(images, instruction, 0)
        clip = clip.take(evenly(len(clip), self._judge.max_frames))
        return self._is_done(clip, instruction, self._judge.progress(clip, instruction))

    def _is_done(self, clip: Clip, instruction: str, progress: np.ndarray) -> bool:
        """At the last frame that `progress` covers."""
        assert self._judge
        if not progress[-1] >= _NEARLY_DONE:
            return False
        frames = evenly(len(progress), self._judge.max_frames)
        if np.isnan(done := self._judge.success(clip.take(frames), instruction, progress[frames])):
            raise Unusable("The done signal has no value.")
        return done >= self.done_threshold


@dataclass(kw_only=True)
class SelfReferencedReward(_ProgressReward):
    """SRPO: 1 for a success. A failure earns up to `weight`, by its nearness to the same batch's successes.

    Nearness is between embeddings if the model has `embed(clip)`, and otherwise between progress curves.
    """

    weight: float = 0.6

    _needs = ()  # it ranks failures within a batch, which the audit does not measure

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("reward.weight", self.weight, 0, 1)

    def __call__(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        scores, tasks = np.array([float(episode.success) for episode in episodes]), defaultdict(list)
        for index, episode in enumerate(episodes):
            tasks[episode.task].append(index)
        for rows in map(np.array, tasks.values()):
            won = scores[rows] == 1
            if won.any() and not won.all():
                vectors = np.array([self._vector(episodes[row]) for row in rows])
                distances = cdist(vectors[~won], success_centres(vectors[won])).min(1)
                scores[rows[~won]] = self.weight * nearness(distances)
        return list(map(_at_the_end, episodes, scores))

    def _judged(self, episode: Episode) -> Episode:
        return episode if hasattr(self.model, "embed") else super()._judged(episode)

    def _vector(self, episode: Episode) -> np.ndarray:
        if embed := getattr(self.model, "embed", None):
            return embed(self._clip(episode.images, episode.instruction, episode.spec.seed))
        moments = len(episode.progress)
        return np.interp(np.linspace(0, moments - 1, _CURVE_POINTS), np.arange(moments), episode.progress)


def shaping(potential: np.ndarray, gamma: float, terminal: bool) -> np.ndarray:
    """[T] from [T + 1]. Invariance needs a terminal state's potential to be 0; a time limit keeps its own."""
    return gamma * np.r_[potential[1:-1], 0.0 if terminal else potential[-1]] - potential[:-1]


def nearness(distances: np.ndarray) -> np.ndarray:
    """From near 1 for the nearest to near 0 for the farthest; a half if they are all alike."""
    spread = np.ptp(distances)
    return (
        expit(10 * (0.5 - (distances - distances.min()) / spread)) if spread >= 1e-6 else np.full(len(distances), 0.5)
    )


def _at_the_end(episode: Episode, amount: float) -> np.ndarray:
    rewards = np.zeros(len(episode.steps))
    rewards[-1:] = amount
    return rewards
