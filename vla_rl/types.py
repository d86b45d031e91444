"""The values that pass between environments, policies and algorithms.

Shapes: B rows, T decisions, H actions in a chunk, A numbers in an action, K random choices along a chunk.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl._errors import UserError

if TYPE_CHECKING:  # the simulator imports this module, and must start without torch
    from torch import Tensor

__all__ = ["ActionSpec", "Observation", "Sample", "Score"]

# Placement ids below this are for training. The next as many are reserved for tuning and for choosing checkpoints,
# and those after them stand in for official starts where a task has none.
RESERVED_PLACEMENTS = 2**48
TEST_PLACEMENTS = 2 * RESERVED_PLACEMENTS


@dataclass(frozen=True)
class ActionSpec:
    """What an action's numbers mean. An environment and a policy each declare one, and the two must be equal."""

    space: str
    size: int
    rate_hz: float
    rotation: str
    gripper_closed: float  # the command that closes the gripper
    scale: tuple[float, ...]  # metres or radians for a command of 1, for each number but the gripper's

    def check(self, env: ActionSpec) -> None:
        for name in (field.name for field in fields(self)):
            if getattr(self, name) != getattr(env, name):
                raise UserError(
                    f"The policy's actions have {name}={getattr(self, name)}, but the environment's have "
                    f"{getattr(env, name)}. Use a policy that was trained for this environment."
                )


LIBERO_ACTIONS = ActionSpec("end_effector_delta", 7, 20.0, "axis_angle", 1.0, (0.05,) * 3 + (0.5,) * 3)


@dataclass(frozen=True)
class Observation:
    """A batch of what a policy may see."""

    images: dict[str, np.ndarray]  # uint8 [B, h, w, 3], upright
    state: np.ndarray  # float32 [B, 8]
    instruction: list[str]
    # int64 [B, 2]: each row's episode seed and step. Actors draw noise from these, so that an episode does not
    # depend on its neighbours in the batch.
    keys: np.ndarray
    info: dict[str, Any] = field(default_factory=dict)  # the simulator's truth, a row each: for experts and critics


@dataclass(frozen=True)
class Sample:
    actions: np.ndarray  # [B, H, A], in the environment's units
    trace: dict[str, Tensor] = field(default_factory=dict)  # [B, ...]: what `Policy.score` needs to score this draw
    log_prob: Tensor | None = None  # [B, K, A]


@dataclass(frozen=True)
class Score:
    log_prob: Tensor  # [B, K, A]
    entropy: Tensor  # [B, K, A]
    features: Tensor  # [B, F]: the policy's view of the scene, for a critic
