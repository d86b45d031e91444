"""What a user's own class must offer. Nothing needs to inherit from these."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from vla_rl.types import ActionSpec, Clip, Episode, Observation, Sample, Score

if TYPE_CHECKING:
    from torch.nn import Parameter

__all__ = ["Actor", "Critic", "Policy", "ProgressModel", "Reward"]


class Actor(Protocol):
    """Anything that acts. It can be evaluated."""

    action_spec: ActionSpec
    cameras: tuple[str, ...]

    def sample(self, obs: Observation, greedy: bool) -> Sample: ...


class Policy(Actor, Protocol):
    """An actor that can score its own draws again, so that PPO and GRPO can train it."""

    temperature: float  # widens the distribution, in `sample` and `score` alike

    def score(self, trace: dict[str, np.ndarray]) -> Score: ...

    def rl_parameters(self) -> Iterator[Parameter]: ...


class Reward(Protocol):
    def __call__(self, episodes: Sequence[Episode]) -> Sequence[np.ndarray]:
        """[T] for each of a batch of finished episodes: the reward for each decision."""


class Critic(Protocol):
    """Says how good each of several chunks would be, so that it can steer an actor."""

    action_spec: ActionSpec
    cameras: tuple[str, ...]
    horizon: int

    def q(self, obs: Observation, actions: np.ndarray) -> np.ndarray:
        """[B, N], for actions [B, N, H, A] in the environment's units."""


class ProgressModel(Protocol):
    """Judges from video how far a task has come. docs/api.md lists what else a model may offer."""

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """[T]: 0 at the start and 1 when the task is done; NaN for a frame with no usable answer."""
