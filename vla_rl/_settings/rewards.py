"""The settings of the built-in rewards."""

from dataclasses import dataclass
from typing import Any, ClassVar

from vla_rl._settings.fields import PathLike, Settings, setting


@dataclass(kw_only=True)
class ScaledRewardSettings(Settings):
    """Of `reward=success` and `reward=env`."""

    section: ClassVar[str] = "reward."

    scale: float = setting(1.0, "multiplies the reward")


@dataclass(kw_only=True)
class ProgressRewardSettings(Settings):
    """Of every reward that reads progress, and all that `reward=shaping` has."""

    section: ClassVar[str] = "reward."

    model: Any = setting(None, "a progress model, as for `progress score`; truth is the simulator's own")
    examples: PathLike | None = setting(None, "successful episodes, for a model that takes some")
    weight: float = setting(1.0, "of progress, where success is worth 1")


@dataclass(kw_only=True)
class GatedRewardSettings(ProgressRewardSettings):
    """Of the rewards that can withhold pay for progress."""

    gated: bool = setting(False, "pay for progress only in episodes that end done")


@dataclass(kw_only=True)
class MilestoneRewardSettings(GatedRewardSettings):
    """Of `reward=milestones` and `reward=stage`."""

    milestones: int | None = setting(None, "evenly spaced; null pays every new best", low=1, high=1_000_000)


@dataclass(kw_only=True)
class PairRewardSettings(GatedRewardSettings):
    """Of `reward=pairs`."""

    done_threshold: float = setting(0.9, "the model's done signal at which an episode ends", high=1)


@dataclass(kw_only=True)
class SelfReferencedRewardSettings(ProgressRewardSettings):
    """Of `reward=srpo`."""

    weight: float = setting(0.6, "the most that a failure earns", high=1)
