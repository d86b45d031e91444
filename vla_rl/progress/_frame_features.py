"""A short vector for each frame, on which a small network can learn from a few hundred examples."""

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._settings.assess import DEFAULT_ENCODER
from vla_rl.progress._encoders import Encoder

_MAP_NUMBERS = 256 * 4 * 4  # of that encoder's map, at this image size
_FINE_MAP_NUMBERS = 128 * 8 * 8
_MAX_FITTED_FRAMES = 2000


class FrameFeatures(nn.Module):
    """The principal components of a frozen encoder's feature maps. They share one scale, so that noise stays small.

    `fine` maps say better where things are, and less well what they are.
    """

    image_size = 64
    width = 128

    centre: Tensor
    components: Tensor

    def __init__(self, device: str = "cpu", fine: bool = False) -> None:
        super().__init__()
        self._encoder = Encoder(DEFAULT_ENCODER, self.image_size, device)
        self._fine = fine
        numbers = _FINE_MAP_NUMBERS if fine else _MAP_NUMBERS
        self.register_buffer("centre", torch.zeros(numbers))
        self.register_buffer("components", torch.zeros(numbers, self.width))

    @property
    def is_fitted(self) -> bool:
        """Whether `fit` has been called, here or before it was saved."""
        return bool(self.centre.any())

    def fit(self, frames: np.ndarray) -> None:
        """Find the components of uint8 frames [n, h, w, 3]."""
        maps = self._maps(frames[:: len(frames) // _MAX_FITTED_FRAMES + 1])
        self.centre.copy_(maps.mean(0))
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            _, _, directions = torch.pca_lowrank(maps, min(self.width, len(maps)))
        spread = ((maps - self.centre) @ directions).square().mean().sqrt()
        self.components[:, : directions.shape[1]] = directions / spread.clamp(min=1e-6)

    def forward(self, frames: np.ndarray) -> Tensor:
        """Return [n, width], on the CPU."""
        return (self._maps(frames) - self.centre) @ self.components

    def _maps(self, frames: np.ndarray) -> Tensor:
        return self._encoder.feature_maps(frames, self._fine).flatten(1).cpu()
