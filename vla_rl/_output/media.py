"""Stills and films that a browser shows."""

import io
from typing import Any

import imageio.v3 as iio
import numpy as np
from imageio.plugins.pyav import PyAVPlugin

from vla_rl._output.video import FAST, FOR_WATCHING, VideoWriter


class _FastH264(PyAVPlugin):
    """imageio's PyAV plugin, which has no argument for an encoder's options."""

    def init_video_stream(self, codec: str, **settings: Any) -> None:  # type: ignore[override]
        """Add the stream, with our options."""
        super().init_video_stream(codec, **settings)
        assert self._video_stream is not None
        self._video_stream.options = FOR_WATCHING | FAST


def encode_still(frame: np.ndarray) -> bytes:
    """Return a PNG of uint8 [h, w, 3]."""
    return iio.imwrite("<bytes>", frame, extension=".png")


def encode_film(frames: np.ndarray, fps: int) -> bytes:
    """Return an MP4 of uint8 [T, h, w, 3]."""
    height, width = frames.shape[1:3]
    if height % 2 or width % 2:  # browsers play only halved colour resolution, which needs even sides
        frames = np.pad(frames, [(0, 0), (0, height % 2), (0, width % 2), (0, 0)], mode="edge")
    buffer = io.BytesIO()
    with iio.imopen(buffer, "w", plugin=_FastH264, extension=".mp4") as file:
        file.write(frames, codec="h264", fps=fps, out_pixel_format="yuv420p")
    return buffer.getvalue()


def encode_clip(frames: np.ndarray, fps: int) -> bytes:
    """Return an MP4 of small frames with even sides, of which a report may have dozens.

    imageio collects all garbage after each file, which takes far longer than encoding one of these.
    """
    buffer = io.BytesIO()
    writer = VideoWriter(buffer, fps, frames.shape[1], frames.shape[2], exact=False)
    writer.write(frames)
    writer.close()
    return buffer.getvalue()
