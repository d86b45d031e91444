"""An optimiser's clipped step, and its moments as named tensors."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from vla_rl._distributed import sharding
from vla_rl._support.errors import UserError


def trained_by(optimizer: Optimizer) -> list[nn.Parameter]:
    """Return all of an optimiser's parameters, in the order that numbers them in its state."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def clipped_step(optimizer: Optimizer, max_norm: float, network: str) -> float:
    """Clip the gradient, step, clear the gradient, and return its norm before clipping."""
    norm = float(torch.nn.utils.clip_grad_norm_(trained_by(optimizer), max_norm))
    if not math.isfinite(norm):
        raise UserError(f"The {network}'s gradient is not finite. Lower its learning rate; the checkpoints are intact.")
    optimizer.step()
    optimizer.zero_grad()
    return norm


def moments(optimizer: Optimizer, prefix: str) -> dict[str, Tensor]:
    """Return the optimiser's state, under names such as `prefix` + "3.exp_avg"."""
    state = optimizer.state_dict()["state"]
    return {f"{prefix}{index}.{key}": value for index, entry in state.items() for key, value in entry.items()}


def load_moments(optimizer: Optimizer, tensors: Mapping[str, Tensor], prefix: str) -> None:
    """Restore what `moments` returned, divided among the ranks as the parameters now are."""
    parameters = trained_by(optimizer)
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name in tensors:
        if name.startswith(prefix):
            index, _, key = name.removeprefix(prefix).partition(".")
            state[int(index)][key] = sharding.place(tensors[name], parameters[int(index)])
    optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})
