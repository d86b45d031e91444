"""Mipmap pyramids, and the patterns that the texture perturbation puts on tables, floors and walls."""

import functools

import numpy as np

PATTERNS = 12


def resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Bilinear samples at the new texel centres, which is how OpenGL drivers make each mipmap level."""
    result = image.astype(np.float32)
    for axis, size in enumerate((height, width)):
        old = result.shape[axis]
        at = ((np.arange(size) + 0.5) * old / size - 0.5).clip(0, old - 1)
        low = at.astype(int)
        share = np.expand_dims((at - low).astype(np.float32), tuple(other for other in range(3) if other != axis))
        result = result.take(low, axis) * (1 - share) + result.take(np.minimum(low + 1, old - 1), axis) * share
    return (result + 0.5).astype(np.uint8)


def pyramid(image: np.ndarray, max_size: int = 1 << 14) -> dict[str, np.ndarray]:
    """`texels`, packed 0x00BBGGRR with all levels end to end, and `mips` [L, 3]: first texel, width, height."""
    levels = [image[..., :3]]
    while max(levels[-1].shape[:2]) > 1:
        levels.append(resize(levels[-1], *(max(size // 2, 1) for size in levels[-1].shape[:2])))
    levels = [level for level in levels if max(level.shape[:2]) <= max_size]
    rgb = np.concatenate([level.reshape(-1, 3) for level in levels]).astype(np.uint32)
    firsts = np.cumsum([0] + [level.size // 3 for level in levels[:-1]])
    mips = [(first, level.shape[1], level.shape[0]) for first, level in zip(firsts, levels, strict=True)]
    return {"texels": rgb[:, 0] | rgb[:, 1] << 8 | rgb[:, 2] << 16, "mips": np.array(mips, np.int64)}


@functools.cache
def pattern(index: int) -> np.ndarray:
    """A tileable uint8 [256, 256, 3] image in two colours: tiles, grain or stone."""
    rng = np.random.RandomState(index)
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(256, 1 / 256)] * 2))
    noise = np.fft.ifft2(np.fft.fft2(rng.randn(256, 256)) * np.exp(-frequency / 6)).real
    noise /= noise.std()
    x, y = np.meshgrid(*[np.arange(256) * 2 * np.pi / 256] * 2)
    field = (4 * np.sin(3 * x) * np.sin(3 * y), np.sin(8 * x + noise), noise)[index % 3]
    mix = (np.tanh(field)[..., None] + 1) / 2
    return (rng.uniform(40, 160, 3) * mix + rng.uniform(110, 240, 3) * (1 - mix)).astype(np.uint8)
