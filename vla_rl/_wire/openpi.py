"""What the two ends of openpi's websocket protocol share: the names in a request, its frames, and the key."""

import asyncio
import logging
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import numpy as np
from PIL import Image

STATE, PROMPT = "observation/state", "prompt"
_LIBERO_CAMERAS = {"agentview": "observation/image", "wrist": "observation/wrist_image"}

# Our additions. The server's metadata has its conventions under OURS. A request may then be a whole batch,
# {ROWS: [observation, ...], GREEDY: bool}, and each observation may have its KEY: an episode's seed and step.
OURS, FORMAT = "vla_rl", 1
ROWS, GREEDY, KEY = "vla_rl/rows", "vla_rl/greedy", "vla_rl/key"

MAX_MESSAGE_BYTES = 16 << 20
MAX_ITEMS = 20_000  # in a message's lists and maps; an array's numbers do not count
MAX_ROWS = 256

# websockets would log a traceback for each stray connection, and the key among the headers when debugging.
SILENT = logging.Logger("silent", logging.CRITICAL)

_T = TypeVar("_T")


def image_key(camera: str) -> str:
    return _LIBERO_CAMERAS.get(camera, f"observation/images/{camera}")


def is_mirrored(camera: str) -> bool:
    """openpi turns LIBERO's raw frames by 180 degrees, where we flip them top to bottom."""
    return camera in _LIBERO_CAMERAS


def reorient(camera: str, frame: np.ndarray) -> np.ndarray:
    """[h, w, 3], from our orientation to the wire's, or back."""
    return frame[:, ::-1] if is_mirrored(camera) else frame


def resize_with_pad(frame: np.ndarray, size: int, method: Image.Resampling) -> np.ndarray:
    """uint8 [size, size, 3]: the whole frame, centred on black."""
    if frame.shape[:2] == (size, size):
        return frame
    height, width = (max(side * size // max(frame.shape[:2]), 1) for side in frame.shape[:2])
    top, left = (size - height) // 2, (size - width) // 2
    padded = np.zeros((size, size, 3), np.uint8)
    resized = np.asarray(Image.fromarray(frame).resize((width, height), method))
    padded[top : top + height, left : left + width] = resized
    return padded


class NetworkThread:
    """An event loop beside the caller, so that pings are answered while that simulates or runs a policy."""

    def __init__(self) -> None:
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._live, daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, _T]) -> _T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def close(self) -> None:
        """Whatever still runs is cancelled."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _live(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())
