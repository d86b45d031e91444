"""The table's cameras, as a server that lerobot's `zmq` camera reads. They have noise, JPEG's losses and a delay."""

import base64
import io
import threading
import time

import mujoco
import numpy as np
import zmq
from PIL import Image

from vla_rl._benchmarks._so101.table import Table

NAMES = ("front", "wrist")
SIDE = 64
_RATE_HZ = 30


class Cameras:
    """Sends frames until it is closed. `settings` are the cameras of a profile's `lerobot.robot`."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._socket = zmq.Context.instance().socket(zmq.PUB)
        port = self._socket.bind_to_random_port("tcp://127.0.0.1")
        common = {"type": "zmq", "server_address": "127.0.0.1", "port": port, "fps": _RATE_HZ}
        self.settings = {name: {**common, "camera_name": name, "width": SIDE, "height": SIDE} for name in NAMES}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._send, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._socket.close(linger=0)

    def _send(self) -> None:
        rng = np.random.default_rng(0)
        with mujoco.Renderer(self._table.model, SIDE, SIDE) as renderer:
            while not self._closing.wait(-time.monotonic() % (1 / _RATE_HZ)):
                images = {}
                for name in NAMES:
                    with self._table.lock:
                        renderer.update_scene(self._table.data, name)
                    noisy = renderer.render() + rng.integers(-3, 4, (SIDE, SIDE, 3))
                    images[name] = _encoded(noisy.clip(0, 255).astype(np.uint8))
                self._socket.send_json({"images": images})


def _encoded(frame: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(frame[..., ::-1]).save(file, "JPEG", quality=90)  # lerobot takes OpenCV's BGR for RGB
    return base64.b64encode(file.getvalue()).decode()
