"""What the guard and the link need of ROS, whichever library speaks it, and the fields of common messages."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

JOINT_STATE = "sensor_msgs/msg/JointState"
POSE = "geometry_msgs/msg/PoseStamped"
JOY = "sensor_msgs/msg/Joy"
TEXT = "std_msgs/msg/String"  # the guard's own topics carry JSON, so that no message package has to be built
Publish = Callable[[dict[str, Any]], None]  # takes a message's fields; those left out are zero
Ask = Callable[[], None]


class Node(Protocol):
    """A ROS node. `kind` is a message's type, such as sensor_msgs/msg/Joy."""

    def subscribe(self, topic: str, kind: str, callback: Callable[[Any], None], *, reliable: bool, depth: int) -> None:
        """Call `callback` with each new message. Stored ones would be old, and are not asked for."""

    def subscribe_latched(self, topic: str, kind: str, callback: Callable[[Any], None]) -> None:
        """Call `callback` with a topic's stored message, and then with each new one."""

    def service_client(self, name: str, kind: str, callback: Callable[[Any], None], request: dict[str, Any]) -> Ask:
        """Return a function that sends a request with these fields, without waiting. `callback` gets each answer."""

    def publisher(self, topic: str, kind: str, *, reliable: bool = True, depth: int = 1) -> Publish:
        """Return a function that publishes a message."""

    def count_publishers(self, topic: str) -> int:
        """Return how many publishers a topic has, with this node's own."""


@dataclass(frozen=True)
class Endpoint:
    """A node's publisher or subscription."""

    topic: str
    kind: str
    publishes: bool
    demands: str | None = None  # what a subscription's QoS asks that a plain reliable publisher does not offer


class PolledNode(Node, Protocol):
    """A node whose callbacks run inside `poll`, in the caller's thread."""

    def poll(self, seconds: float = 0.0) -> None:
        """Hand over what has come, after waiting this long at most for anything to come."""

    def endpoints(self) -> list[Endpoint]:
        """Return the publishers and subscriptions that are known."""


def time_fields(nanoseconds: int) -> dict[str, int]:
    """Return the fields of a Time or a Duration."""
    seconds, rest = divmod(nanoseconds, 10**9)
    return {"sec": seconds, "nanosec": rest}


def header(frame: str | None = None, nanoseconds: int | None = None) -> dict[str, Any]:
    """Return the fields of a Header that is stamped at that time, or else now."""
    return {"stamp": time_fields(time.time_ns() if nanoseconds is None else nanoseconds), "frame_id": frame or ""}


def pose_fields(pose: np.ndarray) -> dict[str, Any]:
    """Return the fields of a Pose, from [7]."""
    return {"position": vector_fields(pose[:3]), "orientation": vector_fields(pose[3:])}


def vector_fields(vector: np.ndarray) -> dict[str, float]:
    """Return the fields of a Vector3 or a Quaternion."""
    return dict(zip("xyzw", vector.tolist(), strict=False))


def read_stamp(message: Any) -> float:
    """Return the time in a message's header, in seconds."""
    return message.header.stamp.sec + message.header.stamp.nanosec / 1e9


def read_pose(message: Any) -> np.ndarray:
    """Return [7], from a PoseStamped."""
    point = message.pose.position
    quat = message.pose.orientation
    return np.array([point.x, point.y, point.z, quat.x, quat.y, quat.z, quat.w])
