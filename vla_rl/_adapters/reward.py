"""Any reward, with its optional members filled in and its answers checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from vla_rl._adapters.members import checked_metrics, class_name, require_members
from vla_rl._support.errors import UserError
from vla_rl.protocols import Algorithm, ProgressModel, Reward
from vla_rl.types import Episode, ScoredEpisode


class RewardAdapter:
    """All that the learning loop and `deploy` ask of a reward."""

    def __init__(self, reward: Reward) -> None:
        require_members(reward, "Reward", {"__call__(episodes)": "which returns rewards [T] for each episode"})
        self._reward: Any = reward
        self._name = class_name(reward)
        model = getattr(reward, "model", None)
        self.needs_images: bool = getattr(reward, "needs_images", model is not None)
        self.reads_true_progress: bool = getattr(reward, "reads_true_progress", False)  # which an arm does not have
        self.progress_model: ProgressModel | None = model if callable(getattr(model, "progress", None)) else None
        self.audit_checks: Sequence[str] | None = getattr(reward, "audit_checks", None)  # None: all of them
        self.examples = getattr(reward, "examples", None)
        self.is_done: Callable[[dict[str, np.ndarray], str], bool] | None = getattr(reward, "is_done", None)
        self.relabel: Callable[[np.ndarray], np.ndarray] | None = getattr(reward, "relabel", None)
        self.learns = hasattr(reward, "update")
        self._has_state = hasattr(reward, "state_dict")
        if self._has_state:
            require_members(reward, "Reward", {"load_state_dict(state)": "which restores what `state_dict` returned"})

    @property
    def description(self) -> str:
        """Its class, with those of its settings that are plain numbers: they decide what it pays."""
        reward = self._reward
        settings = {field.name: getattr(reward, field.name) for field in fields(reward)} if is_dataclass(reward) else {}
        numbers = [f"{name}={value:g}" for name, value in settings.items() if isinstance(value, int | float)]
        if self.progress_model:
            numbers.append(f"model={class_name(self.progress_model)}")
        return f"{self._name}({', '.join(numbers)})"

    def bind(self, algorithm: Algorithm) -> None:
        """Show the reward the algorithm that it will serve."""
        if hasattr(self._reward, "bind"):
            self._reward.bind(algorithm)

    def score(self, episodes: Mapping[int, Episode], remedy: str) -> dict[int, ScoredEpisode]:
        """Return those that could be scored, under their own keys and as the reward judged them.

        An episode with no decision is left out. `remedy` ends the message of any failure.
        """
        begun = {key: episode for key, episode in episodes.items() if len(episode.steps)}
        if not begun:
            return {}
        try:
            judged = getattr(self._reward, "judge", list)(list(begun.values()))
            kept = {key: episode for key, episode in zip(begun, judged, strict=True) if episode is not None}
            rewards = [np.asarray(earned, np.float64) for earned in self._reward(list(kept.values()))]
        except Exception as error:  # a user's class may raise anything
            cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            raise UserError(f"The reward failed: {str(cause).rstrip('.')}. {remedy}") from error
        fault = _fault(list(kept.values()), rewards)
        if fault:
            raise UserError(
                f"{self._name}.__call__ returned {fault}. It must give one finite number for each decision of each "
                f"episode. {remedy}"
            )
        return {key: ScoredEpisode(kept[key], earned) for key, earned in zip(kept, rewards, strict=True)}

    def update(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Let a reward that learns do so, and return its metrics."""
        if not self.learns:
            return {}
        return checked_metrics(f"{self._name}.update", self._reward.update(episodes) or {})

    def state_dict(self) -> Mapping[str, Any]:
        """Return what resuming needs, which is nothing for most rewards."""
        return self._reward.state_dict() if self._has_state else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        if self._has_state and state:
            self._reward.load_state_dict(state)


def _fault(episodes: list[Episode], rewards: list[np.ndarray]) -> str | None:
    if len(rewards) != len(episodes):
        return f"{len(rewards)} arrays for {len(episodes)} episodes"
    for episode, earned in zip(episodes, rewards, strict=True):
        if earned.shape != episode.steps.shape:
            return f"the shape {list(earned.shape)} for an episode of {len(episode.steps)} decisions"
        if not np.isfinite(earned).all():
            return "NaN or infinity"
    return None
