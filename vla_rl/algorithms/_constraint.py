"""SafeVLA's limit on the safety cost, as a Lagrange multiplier."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn


class CostConstraint(nn.Module):
    """Cost weighs more for as long as an episode's mean cost is over `limit`."""

    multiplier: Tensor

    def __init__(self, limit: float, rate: float) -> None:
        super().__init__()
        self._limit = limit
        self._rate = rate
        self.register_buffer("multiplier", torch.tensor(0.001, dtype=torch.float64))

    def adjust(self, episode_costs: Sequence[float]) -> float:
        """Take one step on the multiplier, and return it."""
        excess = np.mean(episode_costs) - self._limit
        self.multiplier.add_(self._rate * excess).clamp_(min=0)
        return float(self.multiplier)

    def combine(self, of_reward: Sequence[np.ndarray], of_cost: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return each episode's advantages, from those of its rewards and those of its costs."""
        weight = float(self.multiplier)
        return [(reward - weight * cost) / (1 + weight) for reward, cost in zip(of_reward, of_cost, strict=True)]
