"""Small networks on situations. They stay on the CPU, where a step takes a few milliseconds.

Shapes: B rows, X numbers in a situation, N edits of each, D numbers in an edit, E networks.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_WIDTH = 128
_SQUEEZED = 32  # features are squeezed to so many, or they would drown the edit and name each episode
_MIN_SPREAD = 0.01  # a number that the data hold still must not be blown up
_MAX_DEVIATIONS = 5.0
_FEATURE_NOISE = 0.5


class Sizes(NamedTuple):
    """The two parts of a situation."""

    features: int  # the frozen policy's own
    numbers: int  # the arm's state, the mean of the proposed chunk, and any privileged state


class Scaler(nn.Module):
    """Standardises situations. Its values are parameters, so that they travel with the weights that RL trains."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self._features = sizes.features
        self.centre = nn.Parameter(torch.zeros(sum(sizes)), requires_grad=False)
        self.spread = nn.Parameter(torch.ones(sum(sizes)), requires_grad=False)

    @property
    def is_fitted(self) -> bool:
        """Whether `fit` has been called, here or before it was saved."""
        return bool(self.centre.any())

    def fit(self, situations: Tensor) -> None:
        """Take the scale from situations [B, X]. The features share one spread, which keeps their geometry."""
        variance = situations.var(0, correction=0)
        if self._features:
            variance[: self._features] = variance[: self._features].mean()
        self.centre.copy_(situations.mean(0))
        self.spread.copy_(variance.sqrt().clamp(min=_MIN_SPREAD))

    def forward(self, situations: Tensor) -> Tensor:
        """Return standardised situations."""
        return ((situations - self.centre) / self.spread).clamp(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)

    def blurred(self, standardised: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Add noise to the features. Without it they would name a frame's episode, and Q would not need the edit."""
        noise = _FEATURE_NOISE * torch.randn(len(standardised), self._features, generator=generator)
        return standardised + F.pad(noise, (0, len(self.centre) - self._features))


class Ensemble(nn.Module):
    """E independent networks that run as one. Every output starts at zero."""

    def __init__(self, count: int, sizes: Sizes, edit_size: int, outputs: int) -> None:
        super().__init__()
        self._sizes = sizes
        self.squeeze = _Linear(count, sizes.features, _SQUEEZED)
        fan_in = _SQUEEZED + sizes.numbers + edit_size
        self.read_situation = _Linear(count, _SQUEEZED + sizes.numbers, _WIDTH, fan_in)
        self.read_edit = _Linear(count, edit_size, _WIDTH, fan_in) if edit_size else None
        self.middle = _Linear(count, _WIDTH, _WIDTH)
        self.out = _Linear(count, _WIDTH, outputs)
        nn.init.zeros_(self.out.weight)

    def forward(self, situations: Tensor, edits: Tensor | None = None) -> Tensor:
        """Return [E, B, N, outputs], for standardised situations [B, X] and edits [B, N, D]. Without edits, N is 1."""
        count = len(self.out.weight)
        features, numbers = situations.expand(count, -1, -1).split(list(self._sizes), -1)
        squeezed = _normalised(self.squeeze(features)).tanh()
        hidden = self.read_situation(torch.cat([squeezed, numbers], -1))[:, :, None]
        if edits is not None:  # a situation is read once for all of its edits
            assert self.read_edit
            hidden = hidden + self.read_edit(edits.flatten(0, 1).expand(count, -1, -1)).unflatten(1, edits.shape[:2])
        rows = hidden.shape[1:3]
        hidden = _normalised(hidden.flatten(1, 2)).relu()
        hidden = _normalised(self.middle(hidden)).relu()
        return self.out(hidden).unflatten(1, rows)


class _Linear(nn.Module):
    """E linear layers, from [E, B, inputs] to [E, B, outputs]."""

    def __init__(self, count: int, inputs: int, outputs: int, fan_in: int | None = None) -> None:
        super().__init__()
        bound = max(fan_in or inputs, 1) ** -0.5
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(count, 1, outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, inputs, self.weight)


def _normalised(hidden: Tensor) -> Tensor:
    """Layer normalisation keeps a critic from extrapolating far beyond its data."""
    return F.layer_norm(hidden, hidden.shape[-1:])
