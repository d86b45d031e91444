"""Recorded episodes as transitions between a policy's decisions.

Values here are Q + 1. Q charges for every step until success, and is scaled so that never succeeding is -1. With the
1 added, the same problem has one reward, at success, and a new network's zeros mean "never".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vla_rl._edit_space import EditSpace
from vla_rl._edits import propose_along
from vla_rl._support.errors import Unusable
from vla_rl.critics._familiarity import thumbnails
from vla_rl.data import Layout, Recording, read_framed, read_instructions, read_steps
from vla_rl.protocols import Actor

Decisions = Mapping[str, np.ndarray]  # an episode's `situations`, `edits`, `steps` and `thumbnails`, a row for each

_RETURN_STEPS = 2  # decisions that a target looks ahead
_MAX_EDIT = 3.0  # a demonstration may be far from the policy, and the networks' inputs should stay modest


@dataclass(frozen=True)
class Transitions:
    """N decisions, each with the situation a few decisions later."""

    situations: Tensor  # [N, X]
    edits: Tensor  # [N, D]
    rewards: Tensor  # [N]: until the later situation
    discounts: Tensor  # [N]: on its value; 0 if the episode ends first
    later: Tensor  # [N, X]
    returns: Tensor  # [N]: what the episode really earned from here
    shares: Tensor  # [N, E]: its weight for each member of the ensemble

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, rows: np.ndarray) -> "Transitions":
        return Transitions(**{name: column[rows] for name, column in vars(self).items()})

    @classmethod
    def join(cls, parts: Sequence["Transitions"]) -> "Transitions":
        """Return all of these, one after another."""
        return cls(**{name: torch.cat([vars(part)[name] for part in parts]) for name in vars(parts[0])})


def read_decisions(recording: Recording, policy: Actor, layout: Layout, horizon: int) -> Decisions:
    """Cut an episode into chunks, and express each as an edit of what `policy` would have done."""
    steps = read_steps(recording)  # first, so that a damaged episode gives its own cause
    if recording.success is None:
        raise Unusable(f"{recording.name} has no outcome. Record it with `vla-rl demos`, or add next.success.")
    executed = recording.column("executed_action")
    actions = steps.actions if executed is None else executed.astype(np.float32)
    starts = np.arange(0, recording.length, horizon)
    lengths = (recording.length - starts).clip(max=horizon)
    chunks = actions[(starts[:, None] + np.arange(horizon)).clip(max=recording.length - 1)]

    images = {
        camera: read_framed(recording, source, starts, layout.framing, camera, layout.flips)
        for camera, source in layout.cameras.items()
    }
    proposal = propose_along(policy, images, steps.state[starts], read_instructions(recording)[starts].tolist())
    return {
        "situations": proposal.situations,
        "edits": EditSpace(policy.action_spec).between(proposal.chunks, chunks, lengths).clip(-_MAX_EDIT, _MAX_EDIT),
        "steps": lengths,
        "thumbnails": thumbnails(images, tuple(policy.cameras), len(starts)).numpy(),
    }


def chunk_cost(steps: int, inner_discount: float) -> float:
    """Return the cost of so many steps within one chunk. DEAS discounts them at a rate of their own."""
    return float(np.sum(inner_discount ** np.arange(steps)))


def transitions_of(
    decisions: Decisions, success: bool, horizon: int, discount: float, inner_discount: float, shares: np.ndarray
) -> Transitions:
    """Return one episode's transitions. A failure's end counts as never succeeding. `shares` is [E]."""
    count = len(decisions["steps"])
    cost_of_never = chunk_cost(horizon, inner_discount) / (1 - discount)
    last_value = 1 - chunk_cost(decisions["steps"][-1] - 1, inner_discount) / cost_of_never if success else 0.0
    to_end = torch.arange(count - 1, -1, -1)
    returns = (last_value * discount**to_end).float()
    ends_first = to_end < _RETURN_STEPS
    situations = torch.tensor(decisions["situations"])
    return Transitions(
        situations=situations,
        edits=torch.tensor(decisions["edits"]),
        rewards=returns * ends_first,
        discounts=discount**_RETURN_STEPS * ~ends_first,
        later=situations[(torch.arange(count) + _RETURN_STEPS).clamp(max=count - 1)],
        returns=returns,
        shares=torch.tensor(shares, dtype=torch.float32).expand(count, -1),
    )
