"""Mipmap pyramids, and the patterns that the texture perturbation puts on tables, floors and walls."""

import functools

import numpy as np

PATTERNS = 12
BORDER = 16  # texels added to each row. Rows that lie a power of two apart would push each other out of the cache


def resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return bilinear samples at the new texel centres, which is how OpenGL drivers make each mipmap level."""
    result = image.astype(np.float32)
    for axis, size in enumerate((height, width)):
        old_size = result.shape[axis]
        positions = ((np.arange(size) + 0.5) * old_size / size - 0.5).clip(0, old_size - 1)
        before = positions.astype(int)
        after = np.minimum(before + 1, old_size - 1)
        other_axes = tuple(other for other in range(3) if other != axis)
        share = np.expand_dims((positions - before).astype(np.float32), other_axes)
        result = result.take(before, axis) * (1 - share) + result.take(after, axis) * share
    return (result + 0.5).astype(np.uint8)


def pyramid(image: np.ndarray, max_size: int = 1 << 14) -> dict[str, np.ndarray]:
    """Return the mipmap levels that are no larger than `max_size`.

    texels  [N]     colours packed as 0x00BBGGRR, all levels end to end
    mips    [L, 3]  first texel, width, height
    """
    levels = [image[..., :3]]
    while max(levels[-1].shape[:2]) > 1:
        height, width, _ = levels[-1].shape
        levels.append(resize(levels[-1], max(height // 2, 1), max(width // 2, 1)))
    levels = [level for level in levels if max(level.shape[:2]) <= max_size]
    rgb = np.concatenate([level.reshape(-1, 3) for level in levels]).astype(np.uint32)
    firsts = np.cumsum([0] + [level.size // 3 for level in levels[:-1]])
    mips = [(first, level.shape[1], level.shape[0]) for first, level in zip(firsts, levels, strict=True)]
    return {"texels": rgb[:, 0] | rgb[:, 1] << 8 | rgb[:, 2] << 16, "mips": np.array(mips, np.int64)}


def bordered(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return a pyramid whose levels wrap around: by a row above and below, a column before, and more after."""
    levels = [
        np.pad(arrays["texels"][first:][: width * height].reshape(height, width), ((1, 1), (1, BORDER - 1)), "wrap")
        for first, width, height in arrays["mips"]
    ]
    mips = arrays["mips"].copy()
    mips[1:, 0] = np.cumsum([level.size for level in levels[:-1]])
    return {"texels": np.concatenate([level.ravel() for level in levels]), "mips": mips}


@functools.cache
def pattern(index: int) -> np.ndarray:
    """Return a tileable uint8 [256, 256, 3] image in two colours: tiles, grain or stone."""
    rng = np.random.RandomState(index)
    cycles = np.fft.fftfreq(256, 1 / 256)
    frequency = np.hypot(*np.meshgrid(cycles, cycles))
    noise = np.fft.ifft2(np.fft.fft2(rng.randn(256, 256)) * np.exp(-frequency / 6)).real
    noise /= noise.std()
    angles = np.arange(256) * 2 * np.pi / 256
    x, y = np.meshgrid(angles, angles)
    tiles = 4 * np.sin(3 * x) * np.sin(3 * y)
    grain = np.sin(8 * x + noise)
    field = (tiles, grain, noise)[index % 3]
    mix = (np.tanh(field)[..., None] + 1) / 2
    dark = rng.uniform(40, 160, 3)
    light = rng.uniform(110, 240, 3)
    return (dark * mix + light * (1 - mix)).astype(np.uint8)
