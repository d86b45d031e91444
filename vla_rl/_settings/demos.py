"""The settings of `vla-rl demos`."""

from dataclasses import dataclass

from vla_rl._settings.fields import setting
from vla_rl._settings.runs import ResumeSettings
from vla_rl._support.errors import UserError


@dataclass(kw_only=True)
class DemosSettings(ResumeSettings):
    """What `record_demos` records."""

    episodes: int = setting(50, "successes to keep, for each task", low=1, high=100_000)
    mistakes: int = setting(
        0, "more episodes for each task, with a stall, a drop, a retry or the wrong object", high=100_000
    )
    rollouts: bool = setting(False, "true: record the policy's episodes as it explores, failures too, with no pushes")
    exploration: str = setting(
        "search",
        "of rollouts: noisy edits that build on earlier successes, independent ones, or the policy's own samples",
        choices=("search", "edits", "samples"),
    )
    disturbance: float = setting(0.2, "the share of the time during which the arm is pushed", high=0.8)
    seed: int = setting(0, "of the placements and the pushes")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.exploration != DemosSettings.exploration and not self.rollouts:
            raise UserError("exploration applies to a policy's own episodes. Add rollouts=true.")
