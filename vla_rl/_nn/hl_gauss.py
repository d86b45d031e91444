"""HL-Gauss: regression as classification into bins, with a Gaussian smear around each target."""

import torch
from torch import Tensor

_DEVIATION = 0.75  # in bins


def histogram(values: Tensor, low: float, high: float, bins: int) -> Tensor:
    """[...] to probabilities [..., bins]. Values at the edges decode inward, so leave room around them."""
    edges = torch.linspace(low, high, bins + 1, device=values.device)
    below = torch.special.ndtr((edges - values.clamp(low, high)[..., None]) / (_DEVIATION * (high - low) / bins))
    return below.diff() / (below[..., -1:] - below[..., :1])


def centres(low: float, high: float, bins: int) -> Tensor:
    half = (high - low) / bins / 2
    return torch.linspace(low + half, high - half, bins)


def expectation(logits: Tensor, low: float, high: float) -> Tensor:
    """[..., bins] to [...]."""
    return logits.softmax(-1) @ centres(low, high, logits.shape[-1]).to(logits)
