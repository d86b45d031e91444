"""The precision in which a part of a model computes."""

import torch
from torch import Tensor


def full_precision(like: Tensor) -> torch.autocast:
    """Return a context that suspends autocast on this tensor's device."""
    return torch.autocast(like.device.type, enabled=False)
