"""A `Robot` as the topics of an arm's driver. Only the guard's thread calls it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vla_rl._adapters.robot import RobotAdapter
from vla_rl._support.errors import UserError
from vla_rl.real._images import RAW
from vla_rl.real._node import JOINT_STATE, POSE, Node, header, pose_fields, read_pose
from vla_rl.real._profile import COMMAND_TYPES, Profile

_ROUNDING = 2  # in `Limits.unit`s: what a robot may change of a target, as its encoders' steps do


class RobotBridge:
    """Publishes what the robot reads, and sends it what the guard commands. It is one of the guard's interlocks.

    `buttons` are those that were down at the latest `tick`, and `leader` is where the leader arm was.
    """

    def __init__(self, node: Node, profile: Profile, robot: RobotAdapter) -> None:
        self.buttons: frozenset[str] = frozenset()
        self.leader: np.ndarray | None = None
        self._profile = profile
        self._robot = robot
        self._reading_fault: str | None = None
        self._sending_fault: str | None = None  # until the guard has seen it
        self._publish_joints = node.publisher(profile.joint_states, JOINT_STATE)
        self._publish_pose = node.publisher(profile.pose, POSE) if profile.pose else None
        self._cameras = {name: node.publisher(topic, RAW) for name, topic in profile.cameras.items()}
        command = profile.command
        node.subscribe(command.topic, COMMAND_TYPES[command.type], self._on_target, reliable=True, depth=1)
        if profile.gripper and profile.gripper.topic:
            node.subscribe(profile.gripper.topic, profile.gripper.type, self._on_grip, reliable=True, depth=1)

    def tick(self) -> None:
        """Read the robot, and publish that."""
        self._reading_fault = self._attempt(self._read)

    def fault(self) -> str | None:
        """Return why the robot cannot be commanded, if there is a reason now, or was one since the last call."""
        fault = self._reading_fault or self._sending_fault
        self._sending_fault = None
        return fault

    def hold(self) -> None:
        """Have the robot keep still by its own means."""
        self._sending_fault = self._attempt(self._robot.hold) or self._sending_fault

    def _attempt(self, work: Callable[[], str | None]) -> str | None:
        """Whatever a driver raises, such as a dead port's error, stops the arm and not the guard."""
        try:
            return work()
        except UserError as error:
            return str(error).rstrip(".")
        except Exception as error:
            return f"{self._robot.name} raised {type(error).__name__}: {' '.join(str(error).split())[:200].rstrip('.')}"

    def _read(self) -> str | None:
        profile = self._profile
        stamp = header(profile.frame)  # from before the reading, so that a slow one is known to be old
        reading = self._robot.read(profile.joints + profile.fingers, profile.cameras, needs_pose=bool(profile.pose))
        self._publish_joints({"header": stamp, "name": list(reading.joints), "position": [*reading.joints.values()]})
        if self._publish_pose:
            self._publish_pose({"header": stamp, "pose": pose_fields(np.asarray(reading.pose, float))})
        for name, publish in self._cameras.items():
            frame = reading.frames[name]
            layout = {"height": frame.shape[0], "width": frame.shape[1], "encoding": "rgb8", "step": 3 * frame.shape[1]}
            publish({"header": stamp, **layout, "data": frame.flatten()})  # a copy: drivers reuse their buffers
        self.buttons = self._robot.buttons()
        self.leader = self._robot.leader(len(profile.joints))
        return self._robot.fault()

    def _on_target(self, message: Any) -> None:
        target = read_pose(message) if self._profile.pose else np.array(message.points[0].positions)
        self._sending_fault = self._attempt(lambda: self._send(target)) or self._sending_fault

    def _send(self, target: np.ndarray) -> str | None:
        """Recordings hold the guard's targets, so a robot with tighter limits of its own would make them untrue."""
        limits = self._profile.limits
        change = limits.offset(target, self._robot.send(target))
        if (np.abs(change) <= _ROUNDING * limits.unit).all():
            return None
        return (
            f"{self._robot.name} changed a target by {limits.describe(change)}. Make the profile's limits the tighter"
        )

    def _on_grip(self, message: Any) -> None:
        self._sending_fault = self._attempt(lambda: self._robot.grip(message.data)) or self._sending_fault
