"""The authors' image pipelines, without TensorFlow or torchvision.

Only JPEG's codec runs on the host. The rest runs on the policy's device, for a whole batch at once. The arithmetic is
float32 and in TensorFlow's order, so that pixels round as they do there.

Between the steps, N frames are planes [rows, 3 * N, columns] or their transpose, so that resampling along the first
axis moves long runs of memory.
"""

import functools
import io
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

SIDE = 224
_CROP_AREA = np.float32(0.9)
_LOBES = 3  # of the Lanczos kernel
_CPU_BATCH = 2  # frames whose intermediate values stay in a CPU's cache


class _Taps(NamedTuple):
    """For each of the `SIDE` rows of a resampled frame, the rows that it is made from."""

    rows: Tensor  # int64 [taps, SIDE]
    weights: Tensor  # float32 [taps, SIDE, 1, 1]


def prepare(images: np.ndarray, device: torch.device, *, mirror: bool, through_jpeg: bool, crop: bool) -> Tensor:
    """Return uint8 frames [N, h, w, 3] as the model was trained on them: uint8 [N, 224, 224, 3] on `device`.

    `through_jpeg` shrinks them as the training data were stored, through JPEG and then Lanczos-3. Otherwise they are
    resized bicubically. Frames of 224 px are taken as resized already.
    """
    batch = _CPU_BATCH if device.type == "cpu" else len(images)
    prepared = []
    for start in range(0, len(images), batch):
        part = images[start : start + batch]
        if through_jpeg and part.shape[1:3] != (SIDE, SIDE):
            columns = _lanczos(_jpeg_round_trip(part, device, mirror))
        else:
            frames = torch.from_numpy(np.array(part)).to(device)
            frames = bicubic(frames.flip(2) if mirror else frames, SIDE)
            columns = frames.permute(2, 3, 0, 1).flatten(1, 2)
        rows = _centre_crop(columns) if crop else columns.permute(2, 1, 0)
        prepared.append(rows.to(torch.uint8).unflatten(1, (3, -1)).permute(2, 0, 3, 1))
    return torch.cat(prepared)


def bicubic(frames: Tensor, side: int) -> Tensor:
    """Return uint8 [N, h, w, 3] as [N, side, side, 3], as torchvision resizes tensors."""
    if frames.shape[1:3] == (side, side):
        return frames
    values = F.interpolate(frames.movedim(3, 1).float(), (side, side), mode="bicubic", antialias=True)
    return values.round().clamp(0, 255).to(torch.uint8).movedim(1, 3)


def _jpeg_round_trip(images: np.ndarray, device: torch.device, mirror: bool) -> Tensor:
    """Return float32 planes [h, 3 * N, w].

    TensorFlow decodes with libjpeg's fast transform and its smooth chroma. Pillow offers that transform only with
    blocky chroma, so the last two steps are done here, in libjpeg's integers.
    """
    height, width = images.shape[1:3]
    decoded = np.array([_encode_and_decode(image, mirror) for image in images])
    planes = torch.from_numpy(decoded).to(device).permute(2, 1, 0, 3)  # [h, YCbCr, N, w]
    luma = planes[:, 0].int()
    chroma = planes[::2, 1:, :, ::2].to(torch.int16)

    chroma = _doubled(_doubled(chroma, 0), 3)[:height, :, :, :width]  # 16 times the values
    rounding = 8 - torch.arange(width, dtype=torch.int16, device=device) % 2
    blue, red = (((chroma + rounding) >> 4) - 128).int().unbind(1)
    # JFIF's factors, times 2^16.
    tints = torch.stack([91881 * red, -22554 * blue - 46802 * red, 116130 * blue], 1)
    tints += 2**15
    tints >>= 16
    tints += luma[:, None]
    return tints.clamp_(0, 255).float().flatten(1, 2)


def _encode_and_decode(frame: np.ndarray, mirror: bool) -> list[np.ndarray]:
    """Return the planes Y, Cb and Cr of one frame, each uint8 [h, w]. Chroma is repeated over blocks of 2 by 2."""
    image = Image.fromarray(frame)
    if mirror:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=95, subsampling="4:2:0")
    with Image.open(file, formats=["JPEG"]) as stored:
        stored.draft("YCbCr", None)
        stored.decoderconfig = (1, 1)  # full size, and the fast transform
        return [np.asarray(plane) for plane in stored.split()]


def _doubled(values: Tensor, axis: int) -> Tensor:
    """Each value becomes two, of three parts itself and one part the nearer neighbour."""
    length = values.shape[axis]
    padded = torch.cat([values.narrow(axis, 0, 1), values, values.narrow(axis, -1, 1)], axis)
    tripled = 3 * values
    pairs = [tripled + padded.narrow(axis, 0, length), tripled + padded.narrow(axis, 2, length)]
    return torch.stack(pairs, axis + 1).flatten(axis, axis + 1)


def _lanczos(planes: Tensor) -> Tensor:
    """Return planes [h, 3 * N, w] as [SIDE columns, 3 * N, SIDE rows]. Pillow's would round between the two passes."""
    rows = _resample(planes)
    columns = _resample(_transposed(rows))
    return columns.round_().clamp_(0, 255)


def _resample(planes: Tensor) -> Tensor:
    """A fused multiply-add, as in a matrix product, would round one pixel in 10,000 the other way."""
    total = planes.new_zeros(SIDE, *planes.shape[1:])
    for rows, weights in zip(*_lanczos_taps(len(planes), planes.device), strict=True):
        total += planes.index_select(0, rows).mul_(weights)
    return total


def _transposed(planes: Tensor) -> Tensor:
    return planes.permute(2, 1, 0).contiguous()


def _centre_crop(columns: Tensor) -> Tensor:
    """Return the centre of planes [columns, 3 * N, rows], stretched back, as [rows, 3 * N, columns]."""
    values = _stretch(columns * float(np.float32(1 / 255)))
    values = _stretch(_transposed(values))
    return values.mul_(255.5)  # TensorFlow's factor, before it drops the fraction


def _stretch(planes: Tensor) -> Tensor:
    taps = _crop_taps(planes.device)
    first = planes.index_select(0, taps.rows[0])
    second = planes.index_select(0, taps.rows[1])
    return second.sub_(first).mul_(taps.weights[1]).add_(first)


@functools.lru_cache(8)
def _crop_taps(device: torch.device) -> _Taps:
    share = np.sqrt(_CROP_AREA)
    start = (1 - share) / 2
    end = start + share
    last = SIDE - 1
    points = start * last + np.arange(SIDE, dtype=np.float32) * ((end - start) * last / last)
    before = points.astype(int)
    beyond = points % 1
    return _taps_on(device, np.stack([before, before + 1]), np.stack([1 - beyond, beyond]))


@functools.lru_cache(8)
def _lanczos_taps(size: int, device: torch.device) -> _Taps:
    step = np.float32(1 / np.float32(SIDE / size))
    stretch = max(step, np.float32(1))  # shrinking widens the kernel
    centres = (np.arange(SIDE, dtype=np.float32) + 0.5) * step
    first = np.ceil(centres - _LOBES * stretch - 0.5).clip(0)
    rows = first + np.arange(int(2 * _LOBES * stretch) + 1, dtype=np.float32)[:, None]  # [taps, SIDE]

    x = np.abs((rows + 0.5 - centres) * (1 / stretch)).clip(1e-4)
    pi = np.float32(np.pi)
    wave = np.sin(pi * x, dtype=float).astype(np.float32)
    window = np.sin(pi * x / _LOBES, dtype=float).astype(np.float32)
    weights = np.where(x <= 1e-3, 1, _LOBES * wave * window / (pi * pi * x * x))
    weights[(x > _LOBES) | (rows >= size)] = 0
    return _taps_on(device, rows.clip(max=size - 1).astype(int), weights * (1 / weights.sum(0)))


def _taps_on(device: torch.device, rows: np.ndarray, weights: np.ndarray) -> _Taps:
    return _Taps(torch.from_numpy(rows).to(device), torch.from_numpy(weights[..., None, None]).to(device))
