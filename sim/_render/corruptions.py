"""LIBERO-Plus's sensor noise: five kinds of ImageNet-C's corruptions, each at ten strengths.

The strengths are the benchmark's, in pixels of a 256 px frame, and scale with the frame. The random draws are our own.
"""

import numpy as np
from scipy import ndimage

_SIDE = 256
_MOTION = ((5, 2), (8, 3), (10, 4), (12, 5), (15, 6), (18, 8), (20, 10), (25, 12), (30, 15), (35, 20))  # radius, sigma
_ZOOM_STEPS = (0.01, 0.01, 0.02, 0.02, 0.03, 0.01, 0.01, 0.02, 0.02, 0.03)
_FOG_DECAYS = (3, 2.8, 2.5, 2.2, 2.0, 1.8, 1.6, 1.5, 1.4, 1.3)
_GLASS_SIGMAS = (0.5, 0.7, 0.9, 1.0, 1.1, 1.3, 1.5, 1.8, 2.2, 2.5)
_GLASS_REACHES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 5)
_GLASS_ROUNDS = (3, 3, 3, 2, 2, 2, 2, 2, 1, 1)


def corrupt(frame: np.ndarray, noise: int, rng: np.random.Generator) -> np.ndarray:
    """Return uint8 [h, h, 3]. `noise` counts from 1, through the ten strengths of each kind in turn."""
    kind, strength = divmod(noise - 1, 10)
    apply = (_motion_blur, _gaussian_blur, _zoom_blur, _fog, _glass_blur)[kind]
    return apply(frame.astype(np.float32), strength, rng).clip(0, 255).astype(np.uint8)


def _motion_blur(frame: np.ndarray, strength: int, rng: np.random.Generator) -> np.ndarray:
    """A trail to one side, whose weight falls as half a Gaussian."""
    radius, sigma = _MOTION[strength]
    angle = np.radians(rng.uniform(-45, 45))
    distances = np.arange(2 * radius + 1)
    weights = np.exp(-0.5 * (distances / sigma) ** 2)
    offsets = np.outer(distances * len(frame) / _SIDE, [np.sin(angle), np.cos(angle)]).round().astype(int)
    blurred = np.zeros_like(frame)
    for weight, (down, right) in zip(weights / weights.sum(), offsets, strict=True):
        blurred += weight * _sampled(frame, np.arange(len(frame))[:, None] + down, np.arange(len(frame)) + right)
    return blurred


def _gaussian_blur(frame: np.ndarray, strength: int, rng: np.random.Generator) -> np.ndarray:
    return _blurred(frame, strength + 1)


def _zoom_blur(frame: np.ndarray, strength: int, rng: np.random.Generator) -> np.ndarray:
    zooms = np.arange(1, 1.11 + 0.05 * strength, _ZOOM_STEPS[strength])
    centre = (len(frame) - 1) / 2
    total = frame.copy()
    for zoom in zooms:
        lines = (centre + (np.arange(len(frame)) - centre) / zoom).round().astype(int)
        total += frame[lines][:, lines]
    return total / (len(zooms) + 1)


def _fog(frame: np.ndarray, strength: int, rng: np.random.Generator) -> np.ndarray:
    """A cloud of noise at every scale. Each finer scale is weaker, by the square of the decay."""
    cloud = np.zeros(frame.shape[:2])
    for octave in range(1, 9):
        grid = rng.uniform(-1, 1, (2**octave, 2**octave)) / _FOG_DECAYS[strength] ** (2 * octave)
        cloud += ndimage.zoom(grid, len(frame) / len(grid), order=1, mode="grid-wrap", grid_mode=True)
    cloud = (cloud - cloud.min()) / np.ptp(cloud)
    density = 255 * 0.5 * (strength + 1)
    return (frame + density * cloud[..., None]) * frame.max() / (frame.max() + density)


def _glass_blur(frame: np.ndarray, strength: int, rng: np.random.Generator) -> np.ndarray:
    """Each pixel takes a neighbour's place, between two blurs."""
    frame = _blurred(frame, _GLASS_SIGMAS[strength])
    reach = _GLASS_REACHES[strength]
    for _ in range(_GLASS_ROUNDS[strength]):
        moves = rng.integers(-reach, reach, (2, *frame.shape[:2])) * len(frame) / _SIDE
        frame = _sampled(frame, *(np.indices(frame.shape[:2]) + moves.round().astype(int)))
    return _blurred(frame, _GLASS_SIGMAS[strength])


def _blurred(frame: np.ndarray, sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter(frame, sigma * len(frame) / _SIDE, mode="nearest", axes=(0, 1))


def _sampled(frame: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return frame[rows.clip(0, len(frame) - 1), columns.clip(0, len(frame) - 1)]
