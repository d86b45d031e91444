"""The settings of a curriculum."""

from dataclasses import dataclass
from typing import ClassVar

from vla_rl._settings.fields import Settings, setting

CURRICULUM_RULES = ("failures", "hardest", "middling")


@dataclass(kw_only=True)
class CurriculumSettings(Settings):
    """Of `curriculum=`."""

    section: ClassVar[str] = "curriculum."

    rule: str = setting("failures", "which starts it favours", choices=CURRICULUM_RULES, kind="curriculum rule")
    temperature: float = setting(1.0, "the larger, the more even the draw", low=1e-3)
    starts: int | None = setting(
        50, "fixed placements for each task; null: fresh ones, and only the task is chosen", low=1, high=100_000
    )
    window: int = setting(20, "latest episodes that a success rate counts", low=1, high=1_000_000)
