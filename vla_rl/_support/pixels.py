"""The one place where a camera's frame becomes a policy's input, for data, simulators, clients and arms alike."""

import numpy as np
from PIL import Image

from vla_rl._support.framing import WHOLE_FRAME, Framing

_PIL_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def framed(frame: np.ndarray, framing: Framing, camera: str) -> np.ndarray:
    """Return uint8 [size, size, 3], from this camera's uint8 [h, w, 3]."""
    frame = _cut(frame, framing, camera)
    if framing.fit == "pad":
        square = _padded(frame, framing)
    else:
        square = _resized(frame, framing.size, framing.size, framing.filter)
    return np.ascontiguousarray(np.rot90(square, -framing.turn.get(camera, 0) // 90))


def all_framed(frames: np.ndarray, framing: Framing, camera: str) -> np.ndarray:
    """Return uint8 [N, size, size, 3], from this camera's uint8 [N, h, w, 3]."""
    if is_unchanged(frames.shape[1:3], framing, camera):
        return frames
    return np.stack([framed(frame, framing, camera) for frame in frames])


def is_unchanged(shape: tuple[int, ...], framing: Framing, camera: str) -> bool:
    """Return whether this camera's frames, of this height and width, are the policy's input already."""
    return tuple(shape) == (framing.size, framing.size) and camera not in framing.crop and camera not in framing.turn


def area_weights(old_size: int, new_size: int) -> np.ndarray:
    """Return [new_size, old_size]: each old pixel's share of each new one."""
    edges = np.linspace(0, old_size, new_size + 1)[:, None]
    covered = np.diff((edges - np.arange(old_size)).clip(0, 1), axis=0)
    return (covered * new_size / old_size).astype(np.float32)


def _cut(frame: np.ndarray, framing: Framing, camera: str) -> np.ndarray:
    left, top, right, bottom = framing.crop.get(camera, WHOLE_FRAME)
    frame = frame[_span(top, bottom, frame.shape[0]), _span(left, right, frame.shape[1])]
    if framing.fit != "crop":
        return frame
    height, width = frame.shape[:2]
    side = min(height, width)
    first_row = (height - side) // 2
    first_column = (width - side) // 2
    return frame[first_row : first_row + side, first_column : first_column + side]


def _span(start: float, end: float, length: int) -> slice:
    """Return the pixels between two shares of a side. There is at least one."""
    first = min(round(start * length), length - 1)
    return slice(first, max(round(end * length), first + 1))


def _padded(frame: np.ndarray, framing: Framing) -> np.ndarray:
    """The frame is centred on black, and rounded as openpi's client rounds it."""
    size = framing.size
    longest = max(frame.shape[:2])
    height = max(frame.shape[0] * size // longest, 1)
    width = max(frame.shape[1] * size // longest, 1)
    top = (size - height) // 2
    left = (size - width) // 2
    padded = np.zeros((size, size, 3), np.uint8)
    padded[top : top + height, left : left + width] = _resized(frame, height, width, framing.filter)
    return padded


def _resized(frame: np.ndarray, height: int, width: int, method: str) -> np.ndarray:
    old_height, old_width = frame.shape[:2]
    if (old_height, old_width) == (height, width):
        return frame
    if method != "area":
        return np.asarray(Image.fromarray(frame).resize((width, height), _PIL_FILTERS[method]))
    rows = area_weights(old_height, height) @ frame.astype(np.float32).reshape(old_height, -1)
    return (area_weights(old_width, width) @ rows.reshape(height, old_width, 3) + 0.5).astype(np.uint8)
