"""The arm's measured state, as the guard and the link both read it."""

from typing import Any

import numpy as np

from vla_rl.real import _rotations
from vla_rl.real._clock import Clock, Freshness
from vla_rl.real._limiter import Limiter
from vla_rl.real._node import JOINT_STATE, POSE, Node, read_pose, read_stamp
from vla_rl.real._profile import Profile

_SAME_TOOL = 5  # in `Limits.unit`s


class ArmState:
    """The newest joints and pose. Joints are matched by name, and may come in several messages.

    `joint_queue` is how many of those are kept between two reads.
    """

    position: np.ndarray  # the last valid one

    def __init__(self, node: Node, profile: Profile, joint_queue: int = 4) -> None:
        self._profile = profile
        self.clock = Clock(node, profile)
        self.limiter = Limiter(profile)
        self.angles = dict.fromkeys(profile.joints + profile.fingers, np.nan)
        self._joint_freshness = {name: Freshness(self.clock) for name in self.angles}
        self._pose_freshness = Freshness(self.clock)
        self._pose_fault: str | None = None
        node.subscribe(profile.joint_states, JOINT_STATE, self._on_joints, reliable=False, depth=joint_queue)
        if profile.pose:
            node.subscribe(profile.pose, POSE, self._on_pose, reliable=False, depth=1)
        self._feedback: Any = None
        if profile.command.feedback and profile.command.feedback != profile.pose:
            node.subscribe(profile.command.feedback, POSE, self._on_feedback, reliable=False, depth=1)

    def fault(self) -> str | None:
        """Return why the arm must not move, if its state gives a reason."""
        fault = self.reading_fault()
        if fault:
            return fault
        escape = self._profile.limits.escape(self.position)
        return f"the arm is outside its limits: {escape}" if escape else None

    def tool_fault(self) -> str | None:
        """Return how the controller's pose differs from the profile's, if it does. The arm must be still."""
        profile = self._profile
        topic = profile.command.feedback
        if topic in (None, profile.pose):
            return None
        if self._feedback is None or self.clock.seconds() - read_stamp(self._feedback) > profile.timeouts.data:
            return f"{topic} is stale"
        offset = profile.limits.offset(self.position, read_pose(self._feedback))
        if (profile.limits.lengths(offset) <= _SAME_TOOL * profile.limits.unit).all():
            return None
        return f"{topic} differs from {profile.pose} by {profile.limits.describe(offset)}: they have different tools"

    def reading_fault(self) -> str | None:
        """Return why the state cannot be trusted, if there is a reason."""
        profile = self._profile
        clock_fault = self.clock.fault()
        if clock_fault:
            return clock_fault
        for name, freshness in self._joint_freshness.items():
            if freshness.age > profile.timeouts.data:
                return f"{profile.joint_states} ({name}) is stale"
        if profile.pose and self._pose_freshness.age > profile.timeouts.data:
            return f"{profile.pose} is stale"
        if not np.isfinite(list(self.angles.values())).all():
            return f"{profile.joint_states} holds NaN"
        return self._pose_fault

    def _on_feedback(self, message: Any) -> None:
        self._feedback = message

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
        self.limiter.measure(position)
