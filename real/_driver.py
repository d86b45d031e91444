"""The guard's end of the driver's command topic: poses, twists or trajectories."""

import numpy as np

from vla_rl.real._node import Node, header, pose_fields, time_fields, vector_fields
from vla_rl.real._profile import COMMAND_TYPES, Profile
from vla_rl.real._state import ArmState

TICK = 0.025  # seconds between calls of `tick`
_HOLD_REPEATS = 3  # a driver may read best effort, so a hold is sent again


class Driver:
    """Moves the arm within its limits, or holds it. An arm at rest gets no command, so other tools can use it."""

    def __init__(self, node: Node, profile: Profile, state: ArmState) -> None:
        self._profile = profile
        self._state = state
        self._takes_twists = profile.command.type == "twist"
        self._publish = node.publisher(profile.command.topic, COMMAND_TYPES[profile.command.type])
        self.moving = False
        self._target = np.empty(0)
        self._holds_left = 0

    def move(self, target: np.ndarray) -> None:
        """Send the arm toward `target`, as far as the limits allow."""
        self.moving = True
        self._holds_left = 0
        self._target = self._state.limiter.limit(target)
        self._send(self._target)

    def hold(self) -> None:
        """Hold the arm where it is, if it is moving."""
        if self.moving:
            self.moving = False
            self._holds_left = _HOLD_REPEATS
            self._target = self._state.position
            self._send_hold()

    def tick(self) -> None:
        """Send again what must be repeated."""
        if self.moving and self._takes_twists:
            self._send(self._state.limiter.limit(self._target))  # a twist has no end, so it is aimed anew
        elif self._holds_left:
            self._holds_left -= 1
            self._send_hold()

    def _send_hold(self) -> None:
        if self._takes_twists:
            self._send_twist(np.zeros(6))
        else:
            self._send(self._target)

    def _send(self, target: np.ndarray) -> None:
        profile = self._profile
        if profile.command.type == "pose":
            self._publish({"header": header(profile.frame), "pose": pose_fields(target)})
            return
        offset = profile.limits.offset(self._state.position, target)
        if self._takes_twists:
            velocity = offset * min(profile.actions.rate_hz, 1 / TICK)
            self._send_twist(profile.limits.shortened(velocity, profile.limits.speed))
        else:
            seconds_at_full_speed = float((np.abs(offset) / profile.limits.speed).max())
            self._send_trajectory(target, max(1 / profile.actions.rate_hz, seconds_at_full_speed))

    def _send_twist(self, velocity: np.ndarray) -> None:
        twist = {"linear": vector_fields(velocity[:3]), "angular": vector_fields(velocity[3:])}
        self._publish({"header": header(self._profile.frame), "twist": twist})

    def _send_trajectory(self, angles: np.ndarray, seconds: float) -> None:
        point = {"positions": angles.tolist(), "time_from_start": time_fields(round(seconds * 1e9))}
        self._publish({"joint_names": self._profile.joints, "points": [point]})  # with no stamp, it starts at once
