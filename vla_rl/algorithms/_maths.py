"""Advantages and losses, as pure functions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

RATIO_LEVELS = ("token", "action", "chunk")


def gae(rewards: np.ndarray, values: np.ndarray, terminal: bool, gamma: float, lam: float) -> np.ndarray:
    """Advantages [T] of one episode. `values` is [T + 1]; a time limit is not terminal, so its last one counts."""
    following = np.r_[values[1:-1], 0.0 if terminal else values[-1]]
    advantages = rewards + gamma * following - values[:-1]
    for step in reversed(range(len(rewards) - 1)):
        advantages[step] += gamma * lam * advantages[step + 1]
    return advantages


def adaptive_lambda(length: int, alpha: float | None, floor: float) -> float:
    """VAPO's rule. It was made for thousands of tokens, and would give a short episode none of its future."""
    return floor if alpha is None else max(1 - 1 / (alpha * length), floor)


def value_loss(values: Tensor, targets: Tensor, old: Tensor, clip: float | None) -> Tensor:
    """With `clip`, a value gains nothing by moving farther than that from its old self."""
    errors = (values - targets).square()
    if clip is not None:
        errors = torch.maximum(errors, (old + (values - old).clamp(-clip, clip) - targets).square())
    return errors.mean()


def group_advantages(returns: np.ndarray) -> np.ndarray:
    """Standardised within one group, by the sample deviation as in SimpleVLA-RL."""
    return (returns - returns.mean()) / (returns.std(ddof=1) + 1e-6)


def advantages_to_go(rewards: Sequence[np.ndarray]) -> list[np.ndarray]:
    """[T] for each episode of a group: a decision gets no credit for what was earned before it.

    An episode's last reward is never behind any decision, so with outcomes alone these are `group_advantages`.
    """
    returns, longest = np.array([earned.sum() for earned in rewards]), max(map(len, rewards))
    behind = np.array([np.pad(earned[:-1], (1, longest - len(earned))).cumsum() for earned in rewards])
    ahead = returns[:, None] - behind
    advantages = (ahead - ahead.mean(0)) / (returns.std(ddof=1) + 1e-6)
    return [row[: len(earned)] for row, earned in zip(advantages, rewards, strict=True)]


def pool_log_ratios(log_ratios: Tensor, ran: Tensor, level: str) -> tuple[Tensor, Tensor]:
    """Sum [N, K, A] to one log-ratio for each token, action or chunk. `ran` [N, K] marks the actions that ran.

    Returns log-ratios and their mask, both [N, units].
    """
    mask = ran[..., None].expand_as(log_ratios)
    log_ratios = log_ratios.where(mask, 0.0)
    if level == "token":
        return log_ratios.flatten(1), mask.flatten(1)
    if level == "action":
        return log_ratios.sum(2), ran
    return log_ratios.sum((1, 2))[:, None], ran.any(1, keepdim=True)


def clipped_loss(ratio: Tensor, advantage: Tensor, low: float, high: float, dual: float | None) -> Tensor:
    """PPO's surrogate. `dual` bounds the loss of a bad action that has become far more likely."""
    loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - low, 1 + high))
    return loss if dual is None else torch.minimum(loss, dual * advantage.abs())


def loss_weights(mask: Tensor, episode: Tensor, length_normalised: bool) -> Tensor:
    """Weights [N, units] that sum to 1: equal for each unit that ran, or else equal for each episode."""
    weights = mask.float()
    if length_normalised:
        weights = weights / torch.bincount(episode, weights.sum(1))[episode, None]
    return weights / weights.sum()
