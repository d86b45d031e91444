"""The policy's end of the wire: the arm's newest state and frames in, and targets out to the guard."""

import time
import uuid
from typing import Any, NamedTuple

import numpy as np

from vla_rl._support.errors import UserError, require
from vla_rl._support.framing import Framing
from vla_rl.real import _images
from vla_rl.real._clock import Clock, Freshness
from vla_rl.real._messages import Command, Status, Stop, StopKind, decode_status, encode
from vla_rl.real._node import TEXT, PolledNode, Publish, read_stamp
from vla_rl.real._profile import Profile
from vla_rl.real._state import ArmState

# A gripper may have a publisher of its own on the joints' topic. Its few messages must outlast the arm's many, for a
# whole tick.
_SHARED_JOINT_QUEUE = 128


def require_ros_extra() -> None:
    """Raise a `UserError` unless the packages that speak DDS are installed."""
    for module in ("cyclonedds", "rosbags"):
        require(module, "ros")


def open_node(profile: Profile) -> PolledNode:
    """Return a new node on the profile's domain and network."""
    require_ros_extra()
    from vla_rl.real._dds import DdsNode

    return DdsNode(profile.domain, profile.network)


class _RepeatedFrame(NamedTuple):
    pixels: np.ndarray
    position: np.ndarray  # the arm's, when these pixels first came
    since: float


class Camera:
    """One camera's topic. It keeps only the newest message, and decodes it only if it is looked at."""

    def __init__(self, profile: Profile, name: str, framing: Framing, clock: Clock) -> None:
        self.topic = profile.cameras[name]
        self.message: Any = None
        self._profile = profile
        self._name = name
        self._framing = framing
        self._freshness = Freshness(clock)
        self._frame: np.ndarray | None = None
        self._repeated: _RepeatedFrame | None = None

    def receive(self, message: Any) -> None:
        """Take a new message."""
        self.message = message
        self._frame = None
        self._freshness.note(read_stamp(message))

    @property
    def frame(self) -> np.ndarray:
        """The newest frame: uint8 [size, size, 3]."""
        if self._frame is None:
            try:
                self._frame = _images.decode(self.message, self._framing, self._name)
            except UserError as error:
                raise UserError(f"{self.topic} cannot be read: {error}") from None
        return self._frame

    def fault(self, position: np.ndarray) -> str | None:
        """Return why the frame cannot be trusted, if there is a reason. `position` is the arm's."""
        if self._freshness.age > self._profile.timeouts.data:
            return f"{self.topic} is stale"
        if self._is_frozen(position):
            return f"{self.topic} shows the same frame while the arm moves"
        return None

    def _is_frozen(self, position: np.ndarray) -> bool:
        """A driver that has lost its camera may go on stamping the last frame. Only a simulated one has no noise."""
        limits = self._profile.limits
        timeout = self._profile.timeouts.data
        now = time.monotonic()
        repeated = self._repeated
        if repeated is None or not np.array_equal(repeated.pixels, self.message.data):
            self._repeated = _RepeatedFrame(self.message.data, position, now)
            return False
        if (limits.distances(repeated.position, position) <= limits.step / 2).all():
            # Once a still arm moves, the frame has half of the time-out in which to change.
            self._repeated = repeated._replace(since=max(repeated.since, now - timeout / 2))
            return False
        return now - repeated.since > timeout


class _OwnStop(NamedTuple):
    armed_at: float | None  # of the arming that it ended
    stop: Stop


class Link:
    """Reads one arm and its cameras. It only listens until `open` is called, so a dry run has no way to command."""

    _publish: Publish

    def __init__(self, node: PolledNode, profile: Profile, cameras: tuple[str, ...], framing: Framing) -> None:
        self.node = node
        self.profile = profile
        self.arm = ArmState(node, profile, _SHARED_JOINT_QUEUE) if profile.fingers else ArmState(node, profile)
        self.cameras = {name: Camera(profile, name, framing, self.arm.clock) for name in cameras}
        self.status: Status | None = None
        self._status_at = -np.inf
        self._digest = profile.digest
        self._name = uuid.uuid4().hex[:8]
        self._own_stop = _OwnStop(None, Stop(""))
        for camera in self.cameras.values():
            node.subscribe(camera.topic, _images.message_type(camera.topic), camera.receive, reliable=False, depth=1)
        node.subscribe(profile.topic("status"), TEXT, self._on_status, reliable=False, depth=1)

    def open(self) -> None:
        """Get ready to command. The guard needs a moment to discover this."""
        self._publish = self.node.publisher(self.profile.topic("command"), TEXT, depth=4)

    def fault(self) -> str | None:
        """Return why the arm may not move now, if there is a reason. One that is found here also stops the guard."""
        status = self.status
        if status is None:
            return "the guard is silent"
        if status.armed_at is None:
            return status.reason
        if status.armed_at == self._own_stop.armed_at:
            self._publish(encode(self._own_stop.stop))  # again, since the guard has not heard it yet
            return self._own_stop.stop.stop
        if status.commander not in (None, self._name):
            return "another process commands the arm, or last did"
        fault = self._own_fault(status)
        if fault:
            self.stop(fault, "stalled" if self.arm.reading_fault() else "ordinary")
        return fault

    def frames(self) -> dict[str, np.ndarray]:
        """Return each camera's newest frame."""
        return {name: camera.frame for name, camera in self.cameras.items()}

    def send(self, target: np.ndarray, closed: bool | None) -> np.ndarray:
        """Send a target, and return it as the limits left it. If `closed` is None, the gripper is left as it is."""
        target = self.arm.limiter.limit(target)
        self._command(target, closed)
        return target

    def rest(self) -> None:
        """Bring the arm to rest, with no need to arm it again."""
        self._command(None, None)

    def stop(self, reason: str, kind: StopKind = "ordinary") -> None:
        """Stop the guard, unless another process commands it."""
        if self.status and self.status.commander not in (None, self._name):
            return
        self._own_stop = _OwnStop(self.status.armed_at if self.status else None, Stop(reason, kind))
        self._publish(encode(self._own_stop.stop))

    def _own_fault(self, status: Status) -> str | None:
        if time.monotonic() - self._status_at > self.profile.timeouts.data:
            return "the guard is silent"
        if status.profile != self._digest:
            return "the guard has another profile"
        fault = self.arm.fault()
        for camera in self.cameras.values():
            fault = fault or camera.fault(self.arm.position)
        return fault

    def _command(self, target: np.ndarray | None, closed: bool | None) -> None:
        assert self.status
        self._publish(encode(Command(self._name, self.status.time, target, closed)))

    def _on_status(self, message: Any) -> None:
        status = decode_status(message.data)
        if status is None:
            return
        if self.status is None or status.armed_at != self.status.armed_at:
            self.arm.limiter.restart()
        if status.profile == self._digest:
            self.arm.limiter.sag = np.array(status.sag)
        self.status = status
        self._status_at = time.monotonic()
