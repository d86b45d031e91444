"""Progress by alignment in time: which moment of an example does each frame show?

The moments are the states of a hidden Markov model that steps back as readily as on. So nothing but the pixels says
which way a clip goes, and one that is played backwards gets its curve backwards.

Shapes: T frames of a clip, S moments of an example, F numbers for a frame.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vla_rl.progress._encoders import Encoder

ENCODER = "facebook/dinov2-small"
IMAGE_SIZE = 224
MOMENTS = 32  # kept of each example
_GRID = 8  # cells on a side; coarser ones lose small objects


class Alignment:
    """A few successful episodes of one task, each as the dense features of some moments and their progress."""

    def __init__(self, device: str, tensors: dict[str, Tensor] | None = None) -> None:
        self._encoder = Encoder(ENCODER, IMAGE_SIZE, device)
        self.tensors = tensors or {}  # for example n: `n.features`, float16 [S, F], and `n.levels` [S]

    def add(self, frames: np.ndarray, levels: np.ndarray) -> None:
        """Keep an example: uint8 frames [S, h, w, 3], and the progress at each."""
        number = len(self._examples())
        self.tensors[f"{number}.features"] = self._features(frames).half()
        self.tensors[f"{number}.levels"] = torch.tensor(levels)

    def progress(self, frames: np.ndarray) -> np.ndarray:
        """Return [T]: how far each frame is ahead of the first, on average over the examples."""
        seen = self._features(frames)
        curves = []
        for features, levels in self._examples():
            expected = posterior(seen, features) @ levels
            # Smoothing draws both ends inwards, even when an example is aligned with itself.
            own = posterior(features, features) @ levels
            curves.append((expected - expected[0]) / (own[-1] - own[0]).clamp(min=0.5))
        return torch.stack(curves).mean(0).numpy()

    def _examples(self) -> Sequence[tuple[Tensor, Tensor]]:
        numbers = range(len(self.tensors) // 2)
        return [(self.tensors[f"{n}.features"].float(), self.tensors[f"{n}.levels"].double()) for n in numbers]

    def _features(self, frames: np.ndarray) -> Tensor:
        patches = F.normalize(self._encoder.feature_maps(frames).cpu(), dim=1)
        return F.adaptive_avg_pool2d(patches, _GRID).flatten(1)


def posterior(frames: Tensor, moments: Tensor) -> Tensor:
    """Return [T, S]: the chance that each of the frames [T, F] shows each of the moments [S, F]."""
    costs = torch.cdist(frames.double(), moments.double()).square()
    stride = len(moments) / len(frames)  # moments from one frame to the next, at the example's own pace
    # Frames that lie closer than the moments repeat each other's evidence.
    weight = min(stride, 1) / (costs.std(1).mean() + 1e-9)
    likelihoods = (-weight * costs).softmax(1)
    places = torch.arange(len(moments), dtype=torch.float64)
    transitions = torch.exp(-(places[:, None] - places).abs() / stride)

    def beliefs(evidence: Tensor) -> Tensor:
        """Row t holds what the rows before it say of its state."""
        rows = [torch.ones_like(places)]
        for likelihood in evidence[:-1]:
            row = (rows[-1] * likelihood) @ transitions
            rows.append(row / row.sum())
        return torch.stack(rows)

    joint = beliefs(likelihoods) * likelihoods * beliefs(likelihoods.flip(0)).flip(0)
    return joint / joint.sum(1, keepdim=True)
