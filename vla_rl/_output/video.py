"""H.264 files, written a frame at a time."""

from pathlib import Path
from typing import IO

import av
import numpy as np


class VideoWriter:
    """`exact` keeps full colour resolution and frequent key frames, for training; browsers cannot play that."""

    def __init__(self, target: Path | IO[bytes], fps: int, height: int, width: int, exact: bool) -> None:
        self._file = av.open(str(target.absolute()) if isinstance(target, Path) else target, "w", format="mp4")
        options = {"crf": "10", "g": "4", "bf": "0"} if exact else {"crf": "24"}
        self._stream = self._file.add_stream("h264", fps, options | {"preset": "veryfast", "threads": "1"})
        self._stream.height, self._stream.width = height, width
        self._stream.pix_fmt = "yuv444p" if exact else "yuv420p"
        self.frames = 0

    def write(self, frames: np.ndarray) -> None:
        for pixels in frames:
            self._file.mux(self._stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        self.frames += len(frames)

    def close(self) -> None:
        self._file.mux(self._stream.encode())
        self._file.close()
