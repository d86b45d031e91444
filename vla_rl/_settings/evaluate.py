"""The settings of `eval`."""

from dataclasses import dataclass

from vla_rl._settings.fields import setting
from vla_rl._settings.runs import ResumeSettings
from vla_rl._settings.train import MAX_SCORED_EPISODES


@dataclass(kw_only=True)
class EvalSettings(ResumeSettings):
    """Of `vla-rl eval`."""

    episodes: int | None = setting(None, "for each task; null: the protocol's number", low=1, high=MAX_SCORED_EPISODES)
    starts: str = setting(
        "official",
        "reserved are the placements set aside for tuning",
        choices=("official", "reserved"),
        kind="set of starts",
    )
    greedy: bool = setting(True, "take the likeliest chunk; a steered policy always samples")
    seed: int = setting(0, "of the policy's noise, if it is not greedy", high=2**63 - 1)
    robustness: bool = setting(False, "also score under each perturbation in turn")
