"""H.264 files, written a frame at a time."""

from pathlib import Path
from typing import IO

import av
import numpy as np

FAST = {"preset": "veryfast", "threads": "1"}  # x264's own preset takes almost three times as long
FOR_WATCHING = {"crf": "24"}
_FOR_TRAINING = {"crf": "10", "g": "4", "bf": "0"}


class VideoWriter:
    """Writes an MP4. `exact` keeps full colour resolution and frequent key frames, for training.

    Browsers cannot play an exact one.
    """

    def __init__(self, target: Path | IO[bytes], fps: int, height: int, width: int, exact: bool) -> None:
        # An absolute path is never taken for a URL.
        self._file = av.open(str(target.absolute()) if isinstance(target, Path) else target, "w", format="mp4")
        quality = _FOR_TRAINING if exact else FOR_WATCHING
        self._stream = self._file.add_stream("h264", fps, quality | FAST)
        self._stream.height = height
        self._stream.width = width
        self._stream.pix_fmt = "yuv444p" if exact else "yuv420p"
        self.frames = 0

    def write(self, frames: np.ndarray) -> None:
        """Add uint8 frames [T, h, w, 3]."""
        for pixels in frames:
            self._file.mux(self._stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        self.frames += len(frames)

    def close(self) -> None:
        """Finish the file."""
        self._file.mux(self._stream.encode())
        self._file.close()
