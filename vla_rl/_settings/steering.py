"""The settings of steering, in `eval`, `serve` and `deploy`."""

from dataclasses import dataclass

from vla_rl._settings.fields import Settings, setting

MAX_CANDIDATES = 1024


@dataclass(kw_only=True)
class SteeringSettings(Settings):
    """How `Steered` picks a chunk."""

    candidates: int = setting(16, "chunks to pick from", low=2, high=MAX_CANDIDATES)
    beta: float = setting(0.0, "the pick's softmax temperature; 0 takes the best")
    caution: float = setting(0.5, "a chunk must beat the greedy one by so many deviations of the critic's members")
