"""What the two ends of openpi's websocket protocol share: the names in a request, its frames, and a thread."""

import asyncio
import logging
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import numpy as np

STATE = "observation/state"
PROMPT = "prompt"
_LIBERO_CAMERAS = {"agentview": "observation/image", "wrist": "observation/wrist_image"}

# Our additions. The server's metadata has its conventions under OURS. A request may then be a whole batch,
# {ROWS: [observation, ...], GREEDY: bool}, and each observation may have its KEY: an episode's seed and step.
OURS = "vla_rl"
FORMAT = 1
ROWS = "vla_rl/rows"
GREEDY = "vla_rl/greedy"
KEY = "vla_rl/key"
FRAMED = "vla_rl/framed"  # true if the client has applied the framing in the metadata

MAX_MESSAGE_BYTES = 16 << 20
MAX_ITEMS = 20_000  # in a message's lists and maps; an array's numbers do not count

# websockets would log a traceback for each stray connection, and the key among the headers when debugging.
SILENT = logging.Logger("silent", logging.CRITICAL)

_T = TypeVar("_T")


def image_key(camera: str) -> str:
    """Return the name of a camera's frame in a request."""
    return _LIBERO_CAMERAS.get(camera, f"observation/images/{camera}")


def is_mirrored(camera: str) -> bool:
    """Return whether a camera's frames are mirrored on the wire.

    openpi turns LIBERO's raw frames by 180 degrees, where we flip them top to bottom.
    """
    return camera in _LIBERO_CAMERAS


def reorient(camera: str, frame: np.ndarray) -> np.ndarray:
    """Return a frame [h, w, 3] turned from our orientation to the wire's, or back."""
    return frame[:, ::-1] if is_mirrored(camera) else frame


class NetworkThread:
    """An event loop beside the caller, so that pings are answered while that simulates or runs a policy."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Run `work` in the loop, wait for it, and return its result."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def close(self) -> None:
        """End the thread. Whatever still runs is cancelled."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())
