"""The settings of `eval`, `compare` and `replay`."""

from collections.abc import Sequence
from dataclasses import dataclass

from vla_rl._settings.fields import PathLike, Settings, setting
from vla_rl._settings.runs import ResumeSettings
from vla_rl._settings.train import MAX_SCORED_EPISODES
from vla_rl._support.errors import UserError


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


@dataclass(kw_only=True)
class CompareSettings(Settings):
    """Of `vla-rl compare`."""

    results: Sequence[PathLike] | None = setting(None, "folders that `eval` wrote; each is compared with the first")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.results is not None and len(set(map(str, self.results))) < 2:
            raise UserError("Give two or more different folders that `vla-rl eval` wrote, as in results=runs/a,runs/b.")


@dataclass(kw_only=True)
class ReplaySettings(Settings):
    """Of `vla-rl replay`."""

    result: PathLike | None = setting(None, "the folder that `eval` wrote")
    task: str | None = setting(None, "one of its tasks; null: the first with a failure")
    episode: int | None = setting(None, "of that task, from 0; null: its first failure", high=MAX_SCORED_EPISODES)
    image_size: int = setting(256, "of each camera's frames", low=32, high=1024)
