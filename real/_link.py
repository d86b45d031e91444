"""The policy's end of the wire: the arm's newest state and frames in, and targets out to the guard."""

import functools
import json
import time
import uuid
from contextlib import suppress
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.real import _images
from vla_rl.real._dds import DdsNode
from vla_rl.real._node import TEXT, ArmState, Freshness, Publish, stamp
from vla_rl.real._profile import Profile


class Camera:
    """Keeps only the newest message, and decodes it only if it is looked at."""

    def __init__(self, topic: str, size: int) -> None:
        self.topic, self.freshness, self._size = topic, Freshness(), size
        self.message: Any = None
        self._frame: np.ndarray | None = None

    def receive(self, message: Any) -> None:
        self.message, self._frame = message, None
        self.freshness.note(stamp(message))

    @property
    def frame(self) -> np.ndarray:
        if self._frame is None:
            try:
                self._frame = _images.decode(self.message, self._size)
            except UserError as error:
                raise UserError(f"{self.topic} cannot be read: {error}") from None
        return self._frame


class Link:
    def __init__(self, profile: Profile, cameras: tuple[str, ...], image_size: int) -> None:
        self.profile, self.node = profile, DdsNode(profile.domain, profile.network)
        self.arm = ArmState(self.node, profile)
        self.cameras = {name: Camera(profile.cameras[name], image_size) for name in cameras}
        for camera in self.cameras.values():
            self.node.subscribe(
                camera.topic, _images.message_type(camera.topic), camera.receive, reliable=False, depth=1
            )
        self.node.subscribe(profile.topic("status"), TEXT, self._on_status, reliable=False, depth=1)
        self.status: dict[str, Any] = {}
        self._heard, self._name = -np.inf, uuid.uuid4().hex[:8]
        self._stopped: tuple[float | None, str] = (None, "")  # the arming that we ended, and why
        self._still: dict[str, tuple[np.ndarray, np.ndarray, float]] = {}  # a frame, and where and when it first came

    @functools.cached_property
    def _publish(self) -> Publish:
        """Made on demand, so that a dry run has no way to command."""
        return self.node.publisher(self.profile.topic("command"), TEXT, depth=4)

    def open(self) -> None:
        """Let the guard discover us before the first command."""
        self._publish  # noqa: B018

    def fault(self) -> str | None:
        """Why the arm may not move now, if there is a reason. One of our own also stops the guard."""
        if self.status.get("armed_at") is None:
            return self.status.get("reason", "the guard is silent")
        if self.status["armed_at"] == self._stopped[0]:
            self.stop(self._stopped[1])  # again, since it has not heard us yet
            return self._stopped[1]
        if self.status["commander"] not in (None, self._name):
            return "another process commands the arm, or last did"
        if fault := self._own_fault():
            self.stop(fault)
        return fault

    def frames(self) -> dict[str, np.ndarray]:
        return {name: camera.frame for name, camera in self.cameras.items()}

    def send(self, target: np.ndarray, closed: bool | None) -> np.ndarray:
        """Returns the target that was really sent. With None, the gripper is left as it is."""
        target = self.arm.limiter.limit(target)
        self._command(target.tolist(), closed)
        return target

    def rest(self) -> None:
        """Hold the arm, with no need to arm it again."""
        self._command(None, None)

    def stop(self, reason: str) -> None:
        if self.status.get("commander") in (None, self._name):
            self._stopped = (self.status.get("armed_at"), reason)
            self._publish({"data": json.dumps({"stop": reason})})

    def _own_fault(self) -> str | None:
        if time.monotonic() - self._heard > self.profile.timeouts["data"]:
            return "the guard is silent"
        if self.status["profile"] != self.profile.digest:
            return "the guard has another profile"
        if fault := self.arm.fault():
            return fault
        for camera in self.cameras.values():
            if camera.freshness.age > self.profile.timeouts["data"]:
                return f"{camera.topic} is stale"
            if self._frozen(camera):
                return f"{camera.topic} shows the same frame while the arm moves"
        return None

    def _frozen(self, camera: Camera) -> bool:
        """A driver that has lost its camera may go on stamping the last frame. Only a simulated one has no noise."""
        limits, here, now = self.profile.limits, self.arm.position, time.monotonic()
        pixels, there, since = self._still.get(camera.topic, (None, here, now))
        if pixels is None or not np.array_equal(pixels, camera.message.data):
            self._still[camera.topic] = (camera.message.data, here, now)
            return False
        if not (limits.lengths(limits.offset(there, here)) > limits.step / 2).any():
            self._still[camera.topic] = (pixels, there, max(since, now - self.profile.timeouts["data"] / 2))
            return False
        return now - since > self.profile.timeouts["data"]

    def _command(self, target: list[float] | None, closed: bool | None) -> None:
        command = {"commander": self._name, "time": self.status["time"], "target": target, "closed": closed}
        self._publish({"data": json.dumps(command)})

    def _on_status(self, message: Any) -> None:
        with suppress(ValueError):
            if isinstance(status := json.loads(message.data), dict) and "protocol" in status:
                self.status, self._heard = status, time.monotonic()
