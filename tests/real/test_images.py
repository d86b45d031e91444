import io
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from vla_rl import UserError
from vla_rl._support.framing import Framing
from vla_rl.real._images import decode

COLOURS = np.array([[[200, 30, 60], [20, 180, 90]], [[40, 70, 220], [128, 128, 128]]], np.uint8)
PICTURE = COLOURS.repeat(16, 0).repeat(16, 1)


def raw(encoding, pixels, **fields):
    rows = np.pad(np.ascontiguousarray(pixels).view(np.uint8).reshape(32, -1), ((0, 0), (0, 6)))
    own = {"width": 32, "height": 32, "step": rows.shape[1], "is_bigendian": 0, "data": rows.ravel()}
    return SimpleNamespace(**own | fields, encoding=encoding)


def corners(message):
    return decode(message, Framing(16), "wrist")[2::11, 2::11].astype(int)


def by_ffmpeg(layout):
    plane = av.VideoFrame.from_ndarray(PICTURE, "rgb24").reformat(format=layout).planes[0]
    return np.frombuffer(plane, np.uint8).reshape(32, -1)


@pytest.mark.parametrize(
    ("encoding", "layout"),
    {
        "rgb8": "rgb24",
        "BGR8": "bgr24",
        "rgba8": "rgba",
        "bgra8": "bgra",
        "yuv422": "uyvy422",
        "yuyv": "yuyv422",
    }.items(),
)
def test_colour_encodings_with_padded_rows(encoding, layout):
    assert np.abs(corners(raw(encoding, by_ffmpeg(layout))) - COLOURS).max() <= 3


@pytest.mark.parametrize("order", ["rggb", "bggr", "gbrg", "grbg"])
def test_bayer(order):
    channel = np.tile(np.reshape(["rgb".index(name) for name in order], (2, 2)), (16, 16))
    assert np.array_equal(corners(raw(f"bayer_{order}8", np.take_along_axis(PICTURE, channel[..., None], 2))), COLOURS)


@pytest.mark.parametrize(
    ("encoding", "kind", "gain"), [("mono8", "u1", 1), ("mono16", "<u2", 256), ("mono16", ">u2", 256)]
)
def test_grey(encoding, kind, gain):
    message = raw(encoding, (PICTURE[..., 0].astype(int) * gain).astype(kind), is_bigendian=int(kind[0] == ">"))
    assert np.array_equal(corners(message), COLOURS[..., [0, 0, 0]])


@pytest.mark.parametrize("kind", ["jpeg", "png"])
def test_compressed(kind):
    Image.fromarray(PICTURE).save(file := io.BytesIO(), kind, quality=98)
    message = SimpleNamespace(format=kind, data=np.frombuffer(file.getvalue(), np.uint8))
    assert np.abs(corners(message) - COLOURS).max() <= 3
    with pytest.raises(UserError, match="damaged"):
        decode(SimpleNamespace(format=kind, data=message.data[:60]), Framing(16), "wrist")


@pytest.mark.parametrize(
    ("encoding", "fields", "named"),
    [("16UC1", {}, "16UC1"), ("rgb8", {"height": 64}, "damaged"), ("rgb8", {"width": 10**6}, "limit")],
)
def test_depth_short_and_huge_images_are_named(encoding, fields, named):
    with pytest.raises(UserError, match=named):
        decode(raw(encoding, PICTURE, **fields), Framing(16), "wrist")
