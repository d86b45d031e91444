"""Optimal transport, for RAPL's match of frames and PEARL's match of clips."""

import torch
from torch import Tensor

_SINKHORN_STEPS = 30
_MATCHING_STEPS = 20
_MATCHING_BLUR = 0.02


def sinkhorn(costs: Tensor, blur: float) -> Tensor:
    """Return the cheapest plans [..., n, m] with even margins, blurred by entropy. Each sums to 1."""
    logits = -costs / blur
    for _ in range(_SINKHORN_STEPS):
        logits = logits.log_softmax(-2).log_softmax(-1)
    return logits.exp() / costs.shape[-2]


def gromov_wasserstein(first: Tensor, second: Tensor) -> Tensor:
    """Return a plan [n, m] between two sets of points that keeps the distances within each set alike."""
    within_first, within_second = (torch.cdist(points, points) for points in (first, second))
    within_first /= within_first.max()
    within_second /= within_second.max()
    plan = first.new_full((len(first), len(second)), 1 / (len(first) * len(second)))
    for _ in range(_MATCHING_STEPS):
        plan = sinkhorn(-2 * within_first @ plan @ within_second, _MATCHING_BLUR)
    return plan


def carried_labels(plan: Tensor, pairs: Tensor, preferences: Tensor) -> Tensor:
    """Return [m, m]: the chance that clip j beats clip j', from the labelled `pairs` [k, 2] of the other set."""
    firsts, seconds = plan[pairs[:, 0]], plan[pairs[:, 1]]
    wins = (firsts * preferences[:, None]).T @ seconds + (seconds * (1 - preferences[:, None])).T @ firsts
    return wins / (wins + wins.T).clamp(min=torch.finfo(wins.dtype).tiny)
