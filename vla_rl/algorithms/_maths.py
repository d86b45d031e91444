"""Advantages and losses, as pure functions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MAX_LOG_RATIO = 20  # so that a ratio stays finite
_STAGE_DIGITS = 5  # the same rewards in other portions must sum to the same stage


class PooledRatios(NamedTuple):
    """A decision's log-ratios, summed to U of them."""

    log_ratio: Tensor  # [N, U]
    counted: Tensor  # bool [N, U]: false where no executed action takes part


def gae(rewards: np.ndarray, values: np.ndarray, terminal: bool, gamma: float, lam: float) -> np.ndarray:
    """Return one episode's advantages [T]. `values` is [T + 1]; a time limit is not terminal, so its last counts."""
    following = np.r_[values[1:-1], 0.0 if terminal else values[-1]]
    advantages = rewards + gamma * following - values[:-1]
    for step in reversed(range(len(rewards) - 1)):
        advantages[step] += gamma * lam * advantages[step + 1]
    return advantages


def adaptive_lambda(length: int, alpha: float | None, floor: float) -> float:
    """Return VAPO's lambda for an episode of `length` decisions, or `floor` if there is no `alpha`.

    The rule was made for thousands of tokens. Without the floor, a short episode would get none of its future.
    """
    if alpha is None:
        return floor
    return max(1 - 1 / (alpha * length), floor)


def value_loss(values: Tensor, targets: Tensor, old: Tensor, clip: float | None) -> Tensor:
    """Return the mean squared error. With `clip`, a value gains nothing by moving farther than that from `old`."""
    errors = (values - targets).square()
    if clip is not None:
        clipped = old + (values - old).clamp(-clip, clip)
        errors = torch.maximum(errors, (clipped - targets).square())
    return errors.mean()


def group_advantages(returns: np.ndarray) -> np.ndarray:
    """Return one group's returns standardised, by the sample deviation as in SimpleVLA-RL."""
    return (returns - returns.mean()) / (returns.std(ddof=1) + 1e-6)


def advantages_to_go(rewards: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return advantages [T] for each episode of a group, with no credit for what was earned before a decision.

    An episode's last reward is never behind any decision, so with outcomes alone these are `group_advantages`.
    """
    returns = np.array([earned.sum() for earned in rewards])
    longest = max(map(len, rewards))
    behind = np.array([np.pad(earned[:-1], (1, longest - len(earned))).cumsum() for earned in rewards])
    ahead = returns[:, None] - behind
    advantages = (ahead - ahead.mean(0)) / (returns.std(ddof=1) + 1e-6)
    return [row[: len(earned)] for row, earned in zip(advantages, rewards, strict=True)]


def advantages_by_stage(rewards: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return advantages [T] for each episode of a group, as in Temporal GRPO.

    A stage lies between two payments. The episodes that entered it are compared on whether they got beyond it, and
    only its own decisions get that credit. So a good grasp is not blamed for a bad placement.
    """
    held = [np.pad(earned.clip(min=0).cumsum(), (1, 0)).round(_STAGE_DIGITS) for earned in rewards]  # [T + 1]
    totals = np.array([each[-1] for each in held])
    advantages = [np.zeros(len(earned)) for earned in rewards]
    for level in np.unique(np.concatenate([each[:-1] for each in held])):
        entered = np.flatnonzero(totals >= level)
        if len(entered) > 1:
            for episode, credit in zip(entered, group_advantages(1.0 * (totals[entered] > level)), strict=True):
                advantages[episode][held[episode][:-1] == level] = credit
    return advantages


def pool_log_ratios(log_ratios: Tensor, executed: Tensor, level: str) -> PooledRatios:
    """Sum [N, K, A] to one log-ratio for each token, action or chunk, over the actions [N, K] that were executed."""
    mask = executed[..., None].expand_as(log_ratios)
    log_ratios = log_ratios.where(mask, 0.0)
    if level == "token":
        return PooledRatios(log_ratios.flatten(1), mask.flatten(1))
    if level == "action":
        return PooledRatios(log_ratios.sum(2), executed)
    return PooledRatios(log_ratios.sum((1, 2))[:, None], executed.any(1, keepdim=True))


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """Return Schulman's k3, whose mean over draws from q is KL(q, p) for `log_ratio` = log p - log q."""
    bounded = log_ratio.clamp(max=MAX_LOG_RATIO)
    return bounded.exp() - 1 - bounded


def clipped_loss(ratio: Tensor, advantage: Tensor, low: float, high: float, dual: float | None) -> Tensor:
    """Return PPO's surrogate loss. `dual` bounds the loss of a bad action that has become far more likely."""
    loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - low, 1 + high))
    return loss if dual is None else torch.minimum(loss, dual * advantage.abs())


def loss_weights(mask: Tensor, episode: Tensor, length_normalised: bool) -> Tensor:
    """Return weights [N, U] that sum to 1: equal for each ratio in `mask`, or if normalised, for each episode."""
    weights = mask.float()
    if length_normalised:
        weights = weights / torch.bincount(episode, weights.sum(1))[episode, None]
    return weights / weights.sum()
