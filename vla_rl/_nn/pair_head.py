"""VLAC's two questions as a head on frames' vectors. Shapes: B clips, T frames."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vla_rl._nn.hl_gauss import centres, histogram

WIDTH = 128  # of a frame's vector

_LEVEL_RANGE = (-0.1, 1.1)
_LEVEL_BINS = 24
_UNCERTAINTY_PENALTY = 0.5  # standard deviations
_DONE_WEIGHT = 0.2
_LEVEL_WEIGHT = 0.1


class PairHead(nn.Module):
    """Says by how much one frame is ahead of another, and whether a frame shows the task done.

    A frame's level of progress is a linear regression or, with `few_shot`, a histogram. Regression is the smoother,
    but after a demonstration or two most frames are unfamiliar, and it would put them all near the middle of the task.
    A histogram shows that a frame is unfamiliar, and its level is then lowered by half a standard deviation.
    """

    def __init__(self, few_shot: bool) -> None:
        super().__init__()
        self._few_shot = few_shot
        self.level = nn.Linear(WIDTH, _LEVEL_BINS if few_shot else 1, bias=few_shot)
        self.pair = nn.Sequential(nn.Linear(2 * WIDTH, 64), nn.GELU(), nn.Linear(64, 1, bias=False))
        self.done = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, 1))

    def difference(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the share of the task by which `second` is ahead. It changes sign with their order."""
        first, second = torch.broadcast_tensors(first, second)
        antisymmetric = self.pair(torch.cat([first, second], -1)) - self.pair(torch.cat([second, first], -1))
        if self._few_shot:
            return self._histogram_level(second) - self._histogram_level(first) + 0.1 * antisymmetric[..., 0]
        return (self.level(second - first) + antisymmetric)[..., 0]

    def loss(self, vectors: Tensor, progress: Tensor, done: Tensor) -> Tensor:
        """Compare every frame of a clip with every other, in both orders. Labels are [B, T], and NaN where unknown."""
        target = progress[:, None] - progress[:, :, None]  # [B, first, second]
        predicted = self.difference(vectors[:, :, None], vectors[:, None])

        has_level = progress.isfinite()
        level_loss = self._level_loss(vectors[has_level], progress[has_level])
        has_done = done.isfinite()
        done_loss = F.binary_cross_entropy_with_logits(self.done(vectors)[..., 0][has_done], done[has_done])
        has_target = target.isfinite()
        pair_loss = F.smooth_l1_loss(predicted[has_target], target[has_target], beta=0.1)
        return pair_loss + _DONE_WEIGHT * done_loss + _LEVEL_WEIGHT * level_loss

    def _level_loss(self, vectors: Tensor, levels: Tensor) -> Tensor | float:
        if not self._few_shot:
            return 0.0
        return F.cross_entropy(self.level(vectors), histogram(levels, *_LEVEL_RANGE, _LEVEL_BINS))

    def _histogram_level(self, vectors: Tensor) -> Tensor:
        probabilities = self.level(vectors).softmax(-1)
        levels = centres(*_LEVEL_RANGE, _LEVEL_BINS).to(vectors)
        mean = probabilities @ levels
        if self.training:
            return mean
        variance = probabilities @ levels.square() - mean.square()
        return mean - _UNCERTAINTY_PENALTY * variance.clamp(min=0).sqrt()
