"""PIL's bilinear resizing, pixel for pixel, for a batch of frames on any device.

torch's `interpolate` has the same filter but rounds otherwise, and shrinking by 7/8 lands on many exact halves.
"""

import numpy as np
import torch
from torch import Tensor

_FRACTION_BITS = 22  # of PIL's fixed-point weights


def resize_bilinear(frames: Tensor, height: int, width: int) -> Tensor:
    """Return uint8 frames [..., h, w] as uint8 [..., height, width]."""
    narrowed = _resize_last_axis(frames, width)
    return _resize_last_axis(narrowed.transpose(-1, -2), height).transpose(-1, -2)


def _resize_last_axis(frames: Tensor, size: int) -> Tensor:
    length = frames.shape[-1]
    if length == size:
        return frames
    step = length / size
    radius = max(step, 1)  # shrinking widens the triangle
    distances = np.arange(length)[:, None] + 0.5 - (np.arange(size) + 0.5) * step  # [length, size]
    weights = (1 - np.abs(distances) / radius).clip(0)
    weights = (weights / weights.sum(0) * 2**_FRACTION_BITS + 0.5).astype(np.int32)

    taps = np.count_nonzero(weights, axis=0).max()
    sources = np.argsort(-weights, axis=0)[:taps]  # the pixels that each new one is made from
    source_weights = torch.as_tensor(np.take_along_axis(weights, sources, 0), device=frames.device)
    source_indices = torch.as_tensor(sources, device=frames.device)
    total = frames.new_full((*frames.shape[:-1], size), 2 ** (_FRACTION_BITS - 1), dtype=torch.int32)
    for indices, weight in zip(source_indices, source_weights, strict=True):
        total += frames.index_select(-1, indices) * weight
    return (total >> _FRACTION_BITS).to(torch.uint8)
