"""Any robot, with its optional members filled in and its answers checked."""

from collections.abc import Collection
from typing import Any

import numpy as np

from vla_rl._adapters.members import class_name, require_members
from vla_rl._support.errors import UserError
from vla_rl.protocols import Robot
from vla_rl.types import RobotReading

_REQUIRED = {
    "read()": "which returns a RobotReading",
    "send(target)": "which moves it, and returns the target that was sent",
    "hold()": "which keeps it where it is",
    "stop()": "which leaves it safe, and lets go of its connection",
    "fault()": "which returns why it cannot be commanded, or None",
}


class RobotAdapter:
    """A `protocols.Robot`. `has_switch` is whether the profile gives it a gripper that is open or closed."""

    def __init__(self, robot: Robot, has_switch: bool) -> None:
        require_members(robot, "Robot", _REQUIRED)
        if has_switch:
            require_members(robot, "Robot", {"grip(closed)": "which the profile's gripper.switch needs"})
        self.name = class_name(robot)
        self.has_buttons = hasattr(robot, "buttons")
        self._robot: Any = robot

    def read(self, joints: Collection[str], cameras: Collection[str], needs_pose: bool) -> RobotReading:
        """Return a reading that has all of these."""
        reading = self._robot.read()
        if not isinstance(reading, RobotReading):
            raise UserError(f"{self.name}.read must return a RobotReading, not a {type(reading).__name__}.")
        for kind, wanted, found in (("joint", joints, reading.joints), ("camera", cameras, reading.frames)):
            missing = [name for name in wanted if name not in found]
            if missing:
                raise UserError(f"{self.name} has no {kind} {missing[0]}. It has: {', '.join(found) or 'none'}.")
        for camera in cameras:
            frame = np.asarray(reading.frames[camera])
            if frame.dtype != np.uint8 or frame.shape[2:] != (3,):
                raise UserError(f"{self.name}'s {camera} must be uint8 [h, w, 3], not {frame.dtype} {frame.shape}.")
        if needs_pose and (reading.pose is None or np.shape(reading.pose) != (7,)):
            raise UserError(f"{self.name}.read must give a pose [7], for end-effector actions.")
        return reading

    def send(self, target: np.ndarray) -> np.ndarray:
        """Move it, and return the target that was sent."""
        return self._numbers("send", self._robot.send(target.copy()), len(target))

    def hold(self) -> None:
        """Keep it where it is."""
        self._robot.hold()

    def stop(self) -> None:
        """Leave it safe."""
        self._robot.stop()

    def fault(self) -> str | None:
        """Return why it cannot be commanded, if there is a reason."""
        fault = self._robot.fault()
        return f"{self.name} reports: {fault}" if fault else None

    def grip(self, closed: bool) -> None:
        """Close or open its gripper."""
        self._robot.grip(closed)

    def buttons(self) -> frozenset[str]:
        """Return the names of the operator's buttons that are down."""
        return frozenset(self._robot.buttons() if self.has_buttons else ())

    def leader(self, joints: int) -> np.ndarray | None:
        """Return the leader arm's joints, if it has one."""
        angles = self._robot.leader() if hasattr(self._robot, "leader") else None
        return None if angles is None else self._numbers("leader", angles, joints)

    def _numbers(self, method: str, values: Any, size: int) -> np.ndarray:
        if np.shape(values) != (size,) or not np.isfinite(values).all():
            raise UserError(f"{self.name}.{method} must return {size} finite numbers, not {values!r}.")
        return np.array(values, float)
