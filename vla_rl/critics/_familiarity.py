"""Whether a scene looks like those that a critic learned from.

An ensemble's members agree about a change that none of them has seen: in a scene whose basket has moved back, they
all still steer to where it was. So the pixels are asked too. Of the stored frames that are most like the present one,
each pixel takes its best match. An arm in a new pose is explained by one frame or another, and a moved object by none.

Shapes: B moments, M stored ones, C cameras, S pixels on a thumbnail's side.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_SIDE = 32
_SEARCH_SIDE = 8
_NEIGHBOURS = 16
_MAX_STORED = 2048
_BATCH = 64
_USUAL_SHARE = 0.98  # of the moments of unseen episodes from the same scene count as familiar
_START_SLACK = 1.15  # a false alarm at the start costs a whole episode
_MIN_STARTS = 10  # fewer say too little of how starts vary
_MIN_LIMIT = 1.0  # levels of 255: a video's compression leaves about so much


def thumbnails(images: Mapping[str, np.ndarray], cameras: tuple[str, ...], moments: int) -> Tensor:
    """Return uint8 [B, C, 3, S, S], from each camera's frames [B, h, w, 3]."""
    small = torch.empty(moments, len(cameras), 3, _SIDE, _SIDE, dtype=torch.uint8)
    for index, camera in enumerate(cameras):
        frames = torch.tensor(np.ascontiguousarray(images[camera])).permute(0, 3, 1, 2)
        small[:, index] = F.adaptive_avg_pool2d(frames.float(), _SIDE).round()
    return small


class Familiarity:
    """`stored` thumbnails [M, C, 3, S, S], and for each camera the most `strangeness` that is still usual."""

    def __init__(self, stored: Tensor, limits: Tensor) -> None:
        self.stored = stored
        self.limits = limits
        self._keys = _search_keys(stored)

    @classmethod
    def fit(cls, fitted: Tensor, unseen: Tensor, rng: np.random.Generator) -> "Familiarity":
        """Keep some of the thumbnails of `fitted` episodes, and set the limits on those of `unseen` ones."""
        stored = fitted[rng.permutation(len(fitted))[:_MAX_STORED]]
        familiarity = cls(stored, torch.full((stored.shape[1],), torch.inf))
        if len(unseen) and stored.shape[1]:
            usual = familiarity.strangeness(unseen[rng.permutation(len(unseen))[:_MAX_STORED]])
            familiarity.limits = _limits(usual)
        return familiarity

    @classmethod
    def of_starts(cls, starts: Tensor, rng: np.random.Generator) -> "Familiarity":
        """The same for first frames. The arm is at home in those, so a small object that has moved stands out.

        Starts are independent, so each is compared with all the others. A few held-out ones give an erratic limit.
        """
        stored = starts[rng.permutation(len(starts))[:_MAX_STORED]]
        familiarity = cls(stored, torch.full((stored.shape[1],), torch.inf))
        if len(stored) >= _MIN_STARTS and stored.shape[1]:
            usual = familiarity.strangeness(stored, skipped=1)
            familiarity.limits = _START_SLACK * _limits(usual)
        return familiarity

    def strangeness(self, seen: Tensor, skipped: int = 0) -> Tensor:
        """Return [B, C]: the root mean square, in levels of 255, of what no neighbour explains.

        The nearest few may be `skipped`, since a stored frame would explain itself.
        """
        return torch.cat([self._unexplained(part, skipped) for part in seen.split(_BATCH)])

    def knows(self, seen: Tensor) -> np.ndarray:
        """Return, for each of these thumbnails' moments, whether every camera shows something usual."""
        return (self.strangeness(seen) <= self.limits).all(1).numpy()

    def _unexplained(self, seen: Tensor, skipped: int) -> Tensor:
        distances = torch.cdist(_search_keys(seen), self._keys, compute_mode="donot_use_mm_for_euclid_dist")
        count = min(_NEIGHBOURS + skipped, len(self.stored))
        nearest = distances.topk(count, largest=False).indices[..., skipped:]  # [C, B, K]
        cameras = torch.arange(len(nearest))[:, None, None]
        neighbours = self.stored[nearest, cameras]  # [C, B, K, 3, S, S]
        present = seen.transpose(0, 1)[:, :, None]
        errors = (neighbours.maximum(present) - neighbours.minimum(present)).amax(3).amin(2)  # uint8 has no sign
        return errors.float().square().mean((2, 3)).sqrt().T


def _limits(usual: Tensor) -> Tensor:
    return usual.quantile(_USUAL_SHARE, dim=0).clamp(min=_MIN_LIMIT)


def _search_keys(small: Tensor) -> Tensor:
    """Return [C, B, X]: thumbnails made smaller still."""
    step = _SIDE // _SEARCH_SIDE
    blocks = small.float().unflatten(4, (_SEARCH_SIDE, step)).unflatten(3, (_SEARCH_SIDE, step))
    return blocks.mean((4, 6)).flatten(2).transpose(0, 1).contiguous()
