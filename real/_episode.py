"""An episode as the arm lived it: step by step, with what was really sent."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class ArmObservation:
    """What the arm and its cameras showed at one tick."""

    frames: dict[str, np.ndarray]  # uint8 [h, w, 3]
    state: np.ndarray  # float32 [S]


@dataclass(frozen=True)
class ArmStep:
    """One tick on which the arm was moved."""

    observation: ArmObservation  # before the action
    action: np.ndarray  # as sent, after the limits
    human: bool  # whether the operator chose it
    time: float


@dataclass
class ArmEpisode:
    """The record of one episode. It grows while the episode runs."""

    steps: list[ArmStep] = field(default_factory=list)
    helped: list[bool] = field(default_factory=list)  # for each of the policy's decisions: whether a person cut in
    success: bool = False
    ended: bool = False
    failed: bool = False  # the operator said so, which a time limit does not
    stopped: str | None = None  # the fault that ended it
    late_ticks: int = 0  # on which the arm rested, for want of a chunk
