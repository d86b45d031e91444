"""The arm's measured state, as the guard and the link both read it."""

import time
from typing import Any

import numpy as np

from vla_rl.real import _rotations
from vla_rl.real._limits import Limiter
from vla_rl.real._node import JOINT_STATE, POSE, Node, read_pose, read_stamp
from vla_rl.real._profile import Profile


class Freshness:
    """How old a stream's newest data is."""

    def __init__(self) -> None:
        self._stamp = 0.0
        self._changed_at = -np.inf

    def note(self, stamp: float) -> None:
        """Take the stamp of a message that has just come."""
        if stamp != self._stamp:
            self._stamp = stamp
            self._changed_at = time.monotonic()

    @property
    def age(self) -> float:
        """Seconds by its stamp, or since the stamp last changed, whichever is worse."""
        return max(time.monotonic() - self._changed_at, time.time() - self._stamp)


class ArmState:
    """The newest joints and pose. Joints are matched by name, and may come in several messages."""

    position: np.ndarray  # the last valid one

    def __init__(self, node: Node, profile: Profile) -> None:
        self._profile = profile
        self.limiter = Limiter(profile.limits)
        self.angles = dict.fromkeys(profile.joints + profile.fingers, np.nan)
        self._joint_freshness = {name: Freshness() for name in self.angles}
        self._pose_freshness = Freshness()
        self._pose_fault: str | None = None
        node.subscribe(profile.joint_states, JOINT_STATE, self._on_joints, reliable=False, depth=4)
        if profile.pose:
            node.subscribe(profile.pose, POSE, self._on_pose, reliable=False, depth=1)

    def fault(self) -> str | None:
        """Return why the arm must not move, if its state gives a reason."""
        profile = self._profile
        for name, freshness in self._joint_freshness.items():
            if freshness.age > profile.timeouts.data:
                return f"{profile.joint_states} ({name}) is stale"
        if profile.pose and self._pose_freshness.age > profile.timeouts.data:
            return f"{profile.pose} is stale"
        if not np.isfinite(list(self.angles.values())).all():
            return f"{profile.joint_states} holds NaN"
        if self._pose_fault:
            return self._pose_fault
        if profile.limits.escaped(self.position):
            return "the arm is outside its limits"
        return None

    def _on_joints(self, message: Any) -> None:
        stamp = read_stamp(message)
        for name, angle in zip(message.name, message.position, strict=False):
            if name in self.angles:
                self.angles[name] = float(angle)
                self._joint_freshness[name].note(stamp)
        if self._profile.pose:
            return
        angles = np.array([self.angles[name] for name in self._profile.joints])
        if np.isfinite(angles).all():
            self._measured(angles)

    def _on_pose(self, message: Any) -> None:
        topic = self._profile.pose
        pose = read_pose(message)
        frame = message.header.frame_id
        self._pose_freshness.note(read_stamp(message))
        if not np.isfinite(pose).all() or not _rotations.is_unit(pose[3:]):
            self._pose_fault = f"{topic} holds NaN, or no unit quaternion"
        elif frame != self._profile.frame:
            self._pose_fault = f"{topic} is in the frame {frame!r}, but the profile's frame is {self._profile.frame!r}"
        else:
            self._pose_fault = None
            pose[3:] /= np.linalg.norm(pose[3:])
            self._measured(pose)

    def _measured(self, position: np.ndarray) -> None:
        self.position = position
        self.limiter.measure(time.monotonic(), position)
