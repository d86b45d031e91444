"""Camera messages as upright RGB."""

import io
import math
import re
from typing import Any

import numpy as np
from PIL import Image

from vla_rl._support.errors import UserError
from vla_rl._support.framing import WHOLE_FRAME, Framing
from vla_rl._support.pixels import framed

RAW = "sensor_msgs/msg/Image"
COMPRESSED = "sensor_msgs/msg/CompressedImage"
IMAGE_TYPES = (RAW, COMPRESSED)
_MAX_PIXELS = 4096 * 4096
# From ROS's encodings to the order of their bytes. rgb8 is used as it comes.
_COLOUR = {"bgr8": "BGR", "8uc3": "BGR", "rgba8": "RGBX", "bgra8": "BGRX", "8uc4": "BGRX"}
_YUV = {"yuv422": "UYVY", "uyvy": "UYVY", "yuv422_yuy2": "YUYV", "yuyv": "YUYV"}
_GREY = ("mono8", "8uc1", "mono16")


def message_type(topic: str) -> str:
    """Return the type of a camera's topic, by image_transport's naming."""
    return COMPRESSED if topic.endswith("/compressed") else RAW


def decode(message: Any, framing: Framing, camera: str) -> np.ndarray:
    """Return this camera's message as a policy's input: uint8 [size, size, 3]."""
    return framed(_pixels(message, _least_size(framing, camera)), framing, camera)


def whole_frame(message: Any) -> np.ndarray:
    """Return a camera's message at its own size: uint8 [h, w, 3]."""
    return _pixels(message, least_size=None)


def _pixels(message: Any, least_size: tuple[int, int] | None) -> np.ndarray:
    try:
        is_raw = hasattr(message, "encoding")
        if is_raw and message.encoding.lower() == "rgb8":  # the usual case, which needs no copy
            return _rows(message)[:, : 3 * message.width].reshape(message.height, message.width, 3)
        image = _raw(message) if is_raw else _compressed(message, least_size)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except UserError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise UserError("its image is damaged, or is not a JPEG or PNG") from None


def _least_size(framing: Framing, camera: str) -> tuple[int, int]:
    """Return the width and height of the smallest frame whose crop still has the policy's number of pixels."""
    left, top, right, bottom = framing.crop.get(camera, WHOLE_FRAME)
    return math.ceil(framing.size / (right - left)), math.ceil(framing.size / (bottom - top))


def _compressed(message: Any, least_size: tuple[int, int] | None) -> Image.Image:
    image = Image.open(io.BytesIO(message.data), formats=("JPEG", "PNG"))
    _check_size(*image.size)
    if image.mode not in ("RGB", "RGBA", "L", "P"):
        raise UserError(f"its images ({message.format}) are neither colour nor grey")
    image.draft("RGB", least_size)  # a JPEG decodes much faster at a fraction of its size
    return image


def _rows(message: Any) -> np.ndarray:
    """The bytes of each row of a raw image, with any padding."""
    _check_size(message.width, message.height)
    return np.asarray(message.data)[: message.height * message.step].reshape(message.height, message.step)


def _raw(message: Any) -> Image.Image:
    encoding = message.encoding.lower()
    width = message.width
    height = message.height
    rows = _rows(message)
    if encoding in _COLOUR:
        return Image.frombytes("RGB", (width, height), rows, "raw", _COLOUR[encoding], message.step)
    if encoding in _GREY:
        if encoding == "mono16":
            high_byte = 0 if message.is_bigendian else 1
            rows = rows[:, high_byte::2]
        return Image.fromarray(rows[:, :width].reshape(height, width))
    if encoding in _YUV:
        return _from_yuv(rows, width, _YUV[encoding])
    bayer = re.fullmatch(r"bayer_([rgb]{4})8", encoding)
    if bayer and sorted(bayer[1]) == list("bggr"):
        return _from_bayer(rows, width, bayer[1])
    raise UserError(f"its encoding {message.encoding!r} is not one of colour or grey that is known")


def _from_yuv(rows: np.ndarray, width: int, order: str) -> Image.Image:
    """Two pixels share their chroma. The values are BT.601's, in video range."""
    height = len(rows)
    pairs = rows[:, : 2 * width].reshape(height, width // 2, 4).astype(np.float32)
    luma = (pairs[..., order.index("Y") :: 2].reshape(height, width) - 16) * (255 / 219)
    chroma = [(pairs[..., order.index(name)].repeat(2, 1) - 128) * (255 / 224) + 128 for name in "UV"]
    planes = np.stack([luma, *chroma], -1).round().clip(0, 255).astype(np.uint8)
    return Image.frombytes("YCbCr", (width, height), planes.tobytes())


def _from_bayer(rows: np.ndarray, width: int, order: str) -> Image.Image:
    """Each cell of 2x2 becomes one pixel."""
    down = len(rows) // 2
    across = width // 2
    cells = rows[: 2 * down, : 2 * across].reshape(down, 2, across, 2).swapaxes(1, 2).reshape(down, across, 4)
    return Image.fromarray(cells[..., [order.index(name) for name in "rgb"]])


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= _MAX_PIXELS:
        raise UserError(f"its images are {width}x{height}, and the limit is 4096x4096")
