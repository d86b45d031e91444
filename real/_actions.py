"""Between a policy's numbers and the arm's positions. An action ends with the gripper's command, if there is one."""

import numpy as np

from vla_rl.real import _rotations
from vla_rl.real._profile import Profile
from vla_rl.types import ActionSpec

_POINTING_DOWN = np.array([1.0, 0, 0, 0])
_HOMING_GAIN = 2.0  # the speed, for each metre or radian that is left


class Actions:
    """What a profile's actions and states mean. `origin` is the position that a delta starts from."""

    def __init__(self, profile: Profile) -> None:
        section = profile.actions
        self._profile = profile
        self._limits = profile.limits
        self._scale = section.scale
        self._absolute = section.space == "joint_position"
        motion_size = len(section.scale)
        self.state_size = motion_size + len(profile.fingers)
        self.spec = ActionSpec(
            space=section.space,
            size=motion_size + 1 if profile.gripper else motion_size,
            rate_hz=float(section.rate_hz),
            rotation="axis_angle" if profile.limits.cartesian else "none",
            gripper_closed=float(section.gripper_closed),
            scale=tuple(section.scale.tolist()),
        )

    def target(self, action: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Return the position that an action asks for."""
        motion = action[: len(self._scale)]
        if self._absolute:
            return motion.clip(-1e6, 1e6) * self._scale
        return self._limits.moved(origin, motion.clip(-1, 1) * self._scale)

    def closes(self, action: np.ndarray) -> bool:
        """Return whether an action's last number is nearer to a closed gripper than to an open one."""
        if not self._profile.gripper:
            return False
        section = self._profile.actions
        middle = (section.gripper_open + section.gripper_closed) / 2
        return bool((action[-1] - middle) * (section.gripper_closed - section.gripper_open) > 0)

    def action(self, target: np.ndarray, closed: bool, origin: np.ndarray) -> np.ndarray:
        """Return the action that asks for this target and gripper."""
        motion = target if self._absolute else self._limits.offset(origin, target)
        action = motion / self._scale
        if self._profile.gripper:
            section = self._profile.actions
            action = np.append(action, section.gripper_closed if closed else section.gripper_open)
        return action.astype(np.float32)

    def guided_target(self, axes: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Return the position that an operator's input asks for. Each axis is from -1 to 1."""
        return self._limits.moved(origin, axes * self._profile.guided_step)

    def homing_target(self, home: np.ndarray, position: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Return the next target on the way home. It goes on until the arm is there, whatever holds the arm back."""
        section = self._profile.actions
        if section.origin == "measured" and self._profile.command.type != "twist":
            return home  # small deltas from the measured position would leave it short
        velocity = self._limits.shortened(_HOMING_GAIN * self._limits.offset(position, home), self._limits.speed)
        return self._limits.moved(origin, velocity / section.rate_hz)

    def state(self, position: np.ndarray, angles: dict[str, float]) -> np.ndarray:
        """Return the policy's state: position and axis-angle, or the joints; then the fingers."""
        if self._limits.cartesian:
            # A driver may give either of a rotation's two quaternions. The one nearer to home's never jumps.
            usual = _POINTING_DOWN if self._profile.home is None else self._profile.home[3:]
            quat = np.copysign(1, position[3:] @ usual) * position[3:]
            position = np.concatenate([position[:3], _rotations.to_vector(quat)])
        elif self._profile.actions.scales_state:
            position = position / self._scale
        fingers = [angles[name] for name in self._profile.fingers]
        return np.concatenate([position, fingers]).astype(np.float32)
