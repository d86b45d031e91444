"""Between a policy's numbers and the arm's positions. An action ends with the gripper's command, if there is one."""

import numpy as np

from vla_rl.real import _rotations
from vla_rl.real._profile import Profile
from vla_rl.types import ActionSpec

_POINTING_DOWN = np.array([1.0, 0, 0, 0])


class Actions:
    def __init__(self, profile: Profile) -> None:
        self._profile, self._limits, own = profile, profile.limits, profile.actions
        self._scale, self._absolute = own["scale"], own["space"] == "joint_position"
        self._grips = (own["gripper_open"], own["gripper_closed"]) if profile.gripper else ()
        self.state_size = len(self._scale) + len(profile.fingers)
        size, rotation = len(self._scale) + bool(self._grips), "axis_angle" if self._limits.cartesian else "none"
        scale = tuple(self._scale.tolist())
        self.spec = ActionSpec(own["space"], size, float(own["rate_hz"]), rotation, float(own["gripper_closed"]), scale)

    def target(self, action: np.ndarray, position: np.ndarray) -> tuple[np.ndarray, bool]:
        """And whether the gripper is to be closed."""
        motion = action[: len(self._scale)]
        closed = bool(self._grips) and bool((action[-1] - np.mean(self._grips)) * np.diff(self._grips)[0] > 0)
        if self._absolute:
            return motion.clip(-1e6, 1e6) * self._scale, closed
        return self._limits.moved(position, motion.clip(-1, 1) * self._scale), closed

    def action(self, target: np.ndarray, closed: bool, position: np.ndarray) -> np.ndarray:
        motion = target if self._absolute else self._limits.offset(position, target)
        return np.r_[motion / self._scale, self._grips[closed : closed + 1]].astype(np.float32)

    def nudged(self, axes: np.ndarray, position: np.ndarray) -> np.ndarray:
        """The target for an operator's input, from -1 to 1 on each axis."""
        return self._limits.moved(position, axes * (self._limits.step if self._absolute else self._scale))

    def state(self, position: np.ndarray, angles: dict[str, float]) -> np.ndarray:
        """Position and axis-angle, or the joints; then the fingers."""
        if self._limits.cartesian:
            # A driver may give either of a rotation's two quaternions. The one nearer to home's never jumps.
            usual = _POINTING_DOWN if self._profile.home is None else self._profile.home[3:]
            position = np.r_[position[:3], _rotations.to_vector(np.copysign(1, position[3:] @ usual) * position[3:])]
        return np.r_[position, [angles[name] for name in self._profile.fingers]].astype(np.float32)
