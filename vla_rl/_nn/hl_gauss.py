"""HL-Gauss: regression as classification into bins, with a Gaussian smear around each target."""

import torch
from torch import Tensor

_DEVIATION = 0.75  # in bins


def histogram(values: Tensor, low: float, high: float, bins: int) -> Tensor:
    """Return probabilities [..., bins] for values [...]. Those at the edges decode inward, so leave room there."""
    edges = torch.linspace(low, high, bins + 1, device=values.device)
    deviation = _DEVIATION * (high - low) / bins
    cumulative = torch.special.ndtr((edges - values.clamp(low, high)[..., None]) / deviation)
    return cumulative.diff() / (cumulative[..., -1:] - cumulative[..., :1])


def centres(low: float, high: float, bins: int) -> Tensor:
    """Return the middle of each of `bins` equal bins from `low` to `high`."""
    half = (high - low) / bins / 2
    return torch.linspace(low + half, high - half, bins)


def expectation(logits: Tensor, low: float, high: float) -> Tensor:
    """Return the mean [...] of the distributions whose logits are [..., bins]."""
    return logits.softmax(-1) @ centres(low, high, logits.shape[-1]).to(logits)
