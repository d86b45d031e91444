"""The authors' image pipelines, without TensorFlow or torchvision. Frames are uint8 [..., h, w, 3].

The arithmetic is float32 and in TensorFlow's order, so that every pixel rounds as it does there.
"""

import functools
import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

SIDE = 224
_CROP_AREA = np.float32(0.9)


def shrink(frame: np.ndarray) -> np.ndarray:
    """One frame, as the training data were stored: through JPEG, then Lanczos-3. One of 224 px has been through it."""
    if frame.shape[:2] == (SIDE, SIDE):
        return frame
    values = _through_jpeg(frame)
    for _ in range(2):  # rows, then columns
        total = np.zeros((SIDE, *values.shape[1:]), np.float32)
        for index, weight in zip(*_lanczos_taps(len(values)), strict=True):
            total += values[index] * weight[:, None, None]
        values = total.swapaxes(0, 1).copy()
    return values.round().clip(0, 255).astype(np.uint8)


def crop(frame: np.ndarray) -> np.ndarray:
    """The centre of one 224 px frame, stretched back."""
    share = np.sqrt(_CROP_AREA)
    start = (1 - share) / 2
    last = SIDE - 1
    points = start * last + np.arange(SIDE, dtype=np.float32) * ((start + share - start) * last / last)
    before, beyond = points.astype(int), (points % 1)[:, None, None]
    values = frame * np.float32(1 / 255)
    for _ in range(2):  # columns, then rows
        first, second = values.swapaxes(0, 1)[before], values.swapaxes(0, 1)[before + 1]
        values = first + (second - first) * beyond
    return (values * np.float32(255.5)).astype(np.uint8)


def bicubic(frames: Tensor, side: int) -> Tensor:
    """[B, h, w, 3] to [B, side, side, 3], as torchvision resizes tensors."""
    if frames.shape[1:3] == (side, side):
        return frames
    values = F.interpolate(frames.movedim(3, 1).float(), (side, side), mode="bicubic", antialias=True)
    return values.round().clamp(0, 255).to(torch.uint8).movedim(1, 3)


def _through_jpeg(frame: np.ndarray) -> np.ndarray:
    """TensorFlow decodes with libjpeg's fast transform and its smooth chroma.

    Pillow offers that transform only with blocky chroma, so the last two steps are done here, in libjpeg's integers.
    """
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "JPEG", quality=95, subsampling="4:2:0")
    with Image.open(file) as image:
        image.draft("YCbCr", None)
        image.decoderconfig = (1, 1)  # full size, fast
        planes = np.asarray(image, np.int32).transpose(2, 0, 1)
    chroma = planes[1:, ::2, ::2]
    for _ in range(2):  # each value becomes two, with a quarter of the nearer neighbour in each
        padded = np.concatenate([chroma[:, :1], chroma, chroma[:, -1:]], 1)
        pairs = np.stack([3 * chroma + padded[:, :-2], 3 * chroma + padded[:, 2:]], 2)
        chroma = pairs.reshape(2, -1, chroma.shape[2]).swapaxes(1, 2)
    height, width = frame.shape[:2]
    blue, red = ((chroma[:, :height, :width] + 8 - np.arange(width, dtype=np.int32) % 2) >> 4) - 128
    tints = np.stack([91881 * red, -22554 * blue - 46802 * red, 116130 * blue], -1)  # JFIF's factors, times 2^16
    return (planes[0, ..., None] + ((tints + 2**15) >> 16)).clip(0, 255).astype(np.float32)


@functools.lru_cache(8)
def _lanczos_taps(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices and weights, [taps, SIDE] each. Pillow's Lanczos would round between its two passes."""
    step = np.float32(1 / np.float32(SIDE / size))
    stretch = max(step, np.float32(1))
    centres = (np.arange(SIDE, dtype=np.float32) + 0.5) * step
    index = np.ceil(centres - 3 * stretch - 0.5).clip(0) + np.arange(int(6 * stretch) + 1, dtype=np.float32)[:, None]
    x, pi = np.abs((index + 0.5 - centres) * (1 / stretch)).clip(1e-4), np.float32(np.pi)
    wave, window = (np.sin(angle, dtype=float).astype(np.float32) for angle in (pi * x, pi * x / 3))
    weights = np.where(x <= 1e-3, 1, 3 * wave * window / (pi * pi * x * x)) * (x <= 3) * (index < size)
    return index.clip(max=size - 1).astype(int), weights * (1 / weights.sum(0))
