"""Camera messages as upright RGB."""

import io
from typing import Any

import numpy as np
from PIL import Image

from vla_rl._support.errors import UserError

RAW, COMPRESSED = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
_MAX_PIXELS = 4096 * 4096
_CHANNELS = {"rgb8": "RGB", "bgr8": "BGR", "8uc3": "BGR", "rgba8": "RGBX", "bgra8": "BGRX", "8uc4": "BGRX"}
_YUV = {"yuv422": "UYVY", "uyvy": "UYVY", "yuv422_yuy2": "YUYV", "yuyv": "YUYV"}
_GREY = ("mono8", "8uc1", "mono16")


def message_type(topic: str) -> str:
    """By image_transport's naming."""
    return COMPRESSED if topic.endswith("/compressed") else RAW


def decode(message: Any, size: int) -> np.ndarray:
    """uint8 [size, size, 3], stretched as the frames of a data set are."""
    try:
        image = _raw(message) if hasattr(message, "encoding") else _compressed(message, size)
        image = image if image.mode == "RGB" else image.convert("RGB")
        return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))
    except UserError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise UserError("its image is damaged, or is not a JPEG or PNG") from None


def _compressed(message: Any, size: int) -> Image.Image:
    image = Image.open(io.BytesIO(message.data), formats=("JPEG", "PNG"))
    _check_size(*image.size)
    if image.mode not in ("RGB", "RGBA", "L", "P"):
        raise UserError(f"its images ({message.format}) are neither colour nor grey")
    image.draft("RGB", (size, size))  # a JPEG decodes much faster at a fraction of its size
    return image


def _raw(message: Any) -> Image.Image:
    encoding, width, height = message.encoding.lower(), message.width, message.height
    _check_size(width, height)
    rows = np.asarray(message.data)[: height * message.step].reshape(height, message.step)
    if encoding in _CHANNELS:
        return Image.frombytes("RGB", (width, height), rows, "raw", _CHANNELS[encoding], message.step)
    if encoding in _GREY:
        high_bytes = rows[:, 1 - message.is_bigendian :: 2] if encoding == "mono16" else rows
        return Image.fromarray(high_bytes[:, :width].reshape(height, width))
    if encoding in _YUV:  # two pixels share their colour; BT.601, in video range
        pairs, order = rows[:, : 2 * width].reshape(height, width // 2, 4).astype(np.float32), _YUV[encoding]
        light = (pairs[..., order.index("Y") :: 2].reshape(height, width) - 16) * (255 / 219)
        colours = [(pairs[..., order.index(name)].repeat(2, 1) - 128) * (255 / 224) + 128 for name in "UV"]
        planes = np.stack([light, *colours], -1).round().clip(0, 255).astype(np.uint8)
        return Image.frombytes("YCbCr", (width, height), planes.tobytes())
    if encoding.startswith("bayer_") and encoding.endswith("8") and sorted(order := encoding[6:-1]) == list("bggr"):
        cells = rows[: height // 2 * 2, : width // 2 * 2].reshape(height // 2, 2, width // 2, 2).swapaxes(1, 2)
        return Image.fromarray(cells.reshape(height // 2, width // 2, 4)[..., [order.index(name) for name in "rgb"]])
    raise UserError(f"its encoding {message.encoding!r} is not one of colour or grey that is known")


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= _MAX_PIXELS:
        raise UserError(f"its images are {width}x{height}, and the limit is 4096x4096")
