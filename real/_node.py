"""What the guard and the link need of ROS, and the arm's state as both read it."""

import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from vla_rl.real._limits import Limiter
from vla_rl.real._profile import Profile

JOINT_STATE, POSE, JOY = "sensor_msgs/msg/JointState", "geometry_msgs/msg/PoseStamped", "sensor_msgs/msg/Joy"
TEXT = "std_msgs/msg/String"  # the guard's own topics carry JSON, so that no message package has to be built
Publish = Callable[[dict[str, Any]], None]  # takes a message's fields; those left out are zero


class Node(Protocol):
    def subscribe(self, topic: str, kind: str, callback: Callable[[Any], None], *, reliable: bool, depth: int) -> None:
        """Never with stored messages, which would be old."""

    def publisher(self, topic: str, kind: str, *, reliable: bool = True, depth: int = 1) -> Publish: ...

    def count_publishers(self, topic: str) -> int: ...


def header(frame: str | None = None, seconds: float | None = None) -> dict[str, Any]:
    whole, rest = divmod(time.time_ns() if seconds is None else round(seconds * 1e9), 10**9)
    return {"stamp": {"sec": whole, "nanosec": rest}, "frame_id": frame or ""}


def stamp(message: Any) -> float:
    return message.header.stamp.sec + message.header.stamp.nanosec / 1e9


def pose_fields(pose: np.ndarray) -> dict[str, Any]:
    return {"position": vector_fields(pose[:3]), "orientation": vector_fields(pose[3:])}


def vector_fields(vector: np.ndarray) -> dict[str, float]:
    return dict(zip("xyzw", vector.tolist(), strict=False))


def read_pose(message: Any) -> np.ndarray:
    place, turn = message.pose.position, message.pose.orientation
    return np.array([place.x, place.y, place.z, turn.x, turn.y, turn.z, turn.w])


class Freshness:
    """How old a stream's newest data is: by its stamp, or since the stamp last changed, whichever is worse."""

    def __init__(self) -> None:
        self.stamp, self._changed = 0.0, -np.inf

    def note(self, stamp: float) -> None:
        if stamp != self.stamp:
            self.stamp, self._changed = stamp, time.monotonic()

    @property
    def age(self) -> float:
        return max(time.monotonic() - self._changed, time.time() - self.stamp)


class ArmState:
    """Joints are matched by name, and may come in several messages, as a gripper's often do."""

    position: np.ndarray  # the last sound one

    def __init__(self, node: Node, profile: Profile) -> None:
        self._profile, self.limiter = profile, Limiter(profile.limits)
        self.angles = dict.fromkeys(profile.joints + profile.fingers, np.nan)
        self._joints = {name: Freshness() for name in self.angles}
        self._pose = Freshness()
        self._pose_fault: str | None = None
        node.subscribe(profile.joint_states, JOINT_STATE, self._on_joints, reliable=False, depth=4)
        if profile.pose:
            node.subscribe(profile.pose, POSE, self._on_pose, reliable=False, depth=1)

    def fault(self) -> str | None:
        """Why the arm must not move, if there is a reason."""
        profile = self._profile
        streams = {f"{profile.joint_states} ({name})": stream for name, stream in self._joints.items()}
        for name, stream in (streams | ({profile.pose: self._pose} if profile.pose else {})).items():
            if stream.age > profile.timeouts["data"]:
                return f"{name} is stale"
        if not np.isfinite(list(self.angles.values())).all():
            return f"{profile.joint_states} holds NaN"
        return self._pose_fault or ("the arm is outside its limits" if profile.limits.escaped(self.position) else None)

    def _on_joints(self, message: Any) -> None:
        for name, angle in zip(message.name, message.position, strict=False):
            if name in self.angles:
                self.angles[name] = float(angle)
                self._joints[name].note(stamp(message))
        angles = np.array([self.angles[name] for name in self._profile.joints])
        if not self._profile.pose and np.isfinite(angles).all():
            self._measured(angles)

    def _on_pose(self, message: Any) -> None:
        pose, topic, frame = read_pose(message), self._profile.pose, message.header.frame_id
        self._pose.note(stamp(message))
        if not np.isfinite(pose).all() or abs(np.linalg.norm(pose[3:]) - 1) > 0.01:
            self._pose_fault = f"{topic} holds NaN, or no unit quaternion"
        elif frame != self._profile.frame:
            self._pose_fault = f"{topic} is in the frame {frame!r}, but the profile's frame is {self._profile.frame!r}"
        else:
            self._pose_fault = None
            self._measured(np.r_[pose[:3], pose[3:] / np.linalg.norm(pose[3:])])

    def _measured(self, position: np.ndarray) -> None:
        self.position = position
        self.limiter.measure(time.monotonic(), position)
