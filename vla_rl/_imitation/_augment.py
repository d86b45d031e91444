"""Random brightness and pixel noise, so that a new policy leans on no renderer's fine detail."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_BRIGHTNESS = 0.1  # the most by which a frame is made brighter or darker, as a share
_PIXEL_NOISE = 4.0  # a standard deviation, of 255


class Jitter(NamedTuple):
    """What is random for one camera, in a batch of B frames."""

    brightness: np.ndarray  # [B]
    noise_start: np.ndarray  # [B]: an index into the pool of noise


class Augmenter:
    """Draws for a whole batch at once, so that a frame gets the same jitter whichever rank and pass it falls to.

    Fresh noise would cost more than the network, so each `block` of frames takes a window of one long draw. That pool
    is twice as long as `pool_frames` frames.
    """

    def __init__(self, image_size: int, pool_frames: int, block: int, rng: np.random.Generator) -> None:
        self._rng = rng
        self._block = min(block, pool_frames)
        self._frame_size = 3 * image_size**2
        self._noise = _PIXEL_NOISE * rng.standard_normal(2 * pool_frames * self._frame_size, np.float32)

    def draw(self, cameras: Sequence[str], batch_size: int) -> dict[str, Jitter]:
        """Return each camera's jitter for the next batch."""
        jitters = {camera: Jitter(np.empty(batch_size, np.float32), np.empty(batch_size, int)) for camera in cameras}
        for first in range(0, batch_size, self._block):
            count = min(self._block, batch_size - first)
            for jitter in jitters.values():
                jitter.brightness[first : first + count] = self._rng.uniform(1 - _BRIGHTNESS, 1 + _BRIGHTNESS, count)
                window = self._rng.integers(len(self._noise) // 2)
                jitter.noise_start[first : first + count] = window + self._frame_size * np.arange(count)
        return jitters

    def apply(self, frames: np.ndarray, jitter: Jitter, positions: np.ndarray) -> np.ndarray:
        """Return float32 images, for the uint8 `frames` at these positions in the batch."""
        images = frames * jitter.brightness[positions, None, None, None]
        for image, start in zip(images, jitter.noise_start[positions].tolist(), strict=True):
            image += self._noise[start : start + self._frame_size].reshape(image.shape)
        return images
