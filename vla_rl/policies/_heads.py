"""Distributions over an action chunk, given features [B, F]. Actions are scaled to -1..1 here."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal
from torch.nn import functional as F

from vla_rl.types import Score

_BINS = 64
Keys = np.ndarray | np.random.Generator | None  # a key for each row, one source for all, or no noise


def _noise(keys: Keys, kind: str, like: Tensor, count: int) -> Tensor:
    """Standard noise [B, count, ...] for `like` [B, ...]."""
    if keys is None:
        return torch.zeros_like(like[:, None])
    shape = (count, *like.shape[1:])
    if isinstance(keys, np.random.Generator):
        rows = getattr(keys, kind)(size=(len(like), *shape))
    else:
        rows = [getattr(np.random.default_rng(key), kind)(size=shape) for key in keys.tolist()]
    return torch.as_tensor(np.array(rows), dtype=like.dtype, device=like.device)


class TokenHead(nn.Module):
    """One token for each number of the chunk, all drawn at once."""

    freezes_backbone = False

    def __init__(self, width: int, horizon: int, size: int) -> None:
        super().__init__()
        self.logits = nn.Sequential(nn.Linear(width, horizon * size * _BINS), nn.Unflatten(1, (horizon, size, _BINS)))

    def draw(self, features: Tensor, keys: Keys, temperature: float, count: int = 1) -> tuple[Tensor, Tensor]:
        """Actions [B, count, H, A], and their choices [B, count, K, A] for `score`. Without keys, the likeliest."""
        logits = self.logits(features) / temperature
        tokens = (logits[:, None] + _noise(keys, "gumbel", logits, count)).argmax(-1)
        return tokens * (2 / (_BINS - 1)) - 1, tokens

    def score(self, features: Tensor, choice: Tensor, temperature: float) -> Score:
        tokens = Categorical(logits=self.logits(features) / temperature, validate_args=False)
        return Score(tokens.log_prob(choice), tokens.entropy())

    def imitation_loss(self, features: Tensor, actions: Tensor) -> Tensor:
        """[B, H, A]. The target spills into neighbouring bins, which tells a small model that bins are ordered."""
        bins = torch.arange(_BINS, device=actions.device)
        target = (-0.5 * ((actions[..., None] + 1) / 2 * (_BINS - 1) - bins) ** 2).softmax(-1)
        return -(target * self.logits(features).log_softmax(-1)).sum(-1)


class GaussianHead(nn.Module):
    """Independent Gaussian noise on each number of the chunk."""

    freezes_backbone = False

    def __init__(self, width: int, horizon: int, size: int, deviation: float = 0.2) -> None:
        super().__init__()
        self.chunk = nn.Sequential(nn.Linear(width, horizon * size), nn.Unflatten(1, (horizon, size)))
        self.log_deviation = nn.Parameter(torch.full((size,), deviation).log())

    def draw(self, features: Tensor, keys: Keys, temperature: float, count: int = 1) -> tuple[Tensor, Tensor]:
        normal = self._normal(features, temperature)
        choice = normal.loc[:, None] + normal.scale[:, None] * _noise(keys, "normal", normal.loc, count)
        return self._actions(features, choice), choice

    def score(self, features: Tensor, choice: Tensor, temperature: float) -> Score:
        normal = self._normal(features, temperature)
        return Score(normal.log_prob(choice), normal.entropy())

    def imitation_loss(self, features: Tensor, actions: Tensor) -> Tensor:
        return F.smooth_l1_loss(self.chunk(features), actions, reduction="none", beta=0.1)

    def _normal(self, features: Tensor, temperature: float) -> Normal:
        return Normal(self._mean(features), self.log_deviation.exp() * temperature, validate_args=False)

    def _mean(self, features: Tensor) -> Tensor:
        return self.chunk(features)

    def _actions(self, features: Tensor, choice: Tensor) -> Tensor:
        return choice


class ResidualHead(GaussianHead):
    """The cloned chunk, plus one Gaussian offset for all of its steps.

    Independent noise averages out over a chunk and hardly moves the arm; a shared offset explores in A dimensions,
    not H * A. RL trains the offset alone, so the cloned chunk is part of the environment and the ratio is exact.
    """

    freezes_backbone = True

    def __init__(self, width: int, horizon: int, size: int) -> None:
        super().__init__(width, horizon, size)
        output = nn.Linear(width, size)
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)
        self.offset = nn.Sequential(nn.Linear(width, width), nn.Tanh(), output, nn.Unflatten(1, (1, size)))

    def offset_loss(self, features: Tensor, actions: Tensor) -> Tensor:
        """The imitation loss once the cloned chunk is fixed."""
        mean = self.chunk(features).detach() + self.offset(features)
        return F.smooth_l1_loss(mean, actions, reduction="none", beta=0.1)

    def _mean(self, features: Tensor) -> Tensor:
        return self.offset(features)

    def _actions(self, features: Tensor, choice: Tensor) -> Tensor:
        return self.chunk(features)[:, None] + choice


HEADS: dict[str, type[TokenHead] | type[GaussianHead]] = {
    "token": TokenHead,
    "gaussian": GaussianHead,
    "residual": ResidualHead,
}
