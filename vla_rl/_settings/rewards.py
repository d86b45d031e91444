"""The settings of the built-in rewards."""

from dataclasses import dataclass
from typing import Any, ClassVar

from vla_rl._settings.fields import PathLike, Settings, setting
from vla_rl._settings.models import HelperSettings
from vla_rl._settings.preferences import LabellerSettings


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


@dataclass(kw_only=True)
class PlannedRewardSettings(HelperSettings):
    """Of `reward=text2reward` and `reward=kagi`."""

    section: ClassVar[str] = "reward."

    plan: PathLike | None = setting(None, "a text file of plans; the VLM adds one for each task that it lacks")
    weight: float = setting(1.0, "of progress, where success is worth 1")


@dataclass(kw_only=True)
class PreferenceRewardSettings(LabellerSettings):
    """Of `reward=pebble`."""

    section: ClassVar[str] = "reward."

    labeller: str = setting("truth", "truth, the simulator's progress; or vlm", choices=("truth", "vlm"))
    labels: int = setting(20, "comparisons that are asked for in each iteration", low=1, high=10_000)
    max_labels: int = setting(200, "in the whole run", low=1, high=100_000)
