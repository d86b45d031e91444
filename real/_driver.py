"""The guard's end of the driver's command topic: poses, twists or trajectories."""

import math
import time
from typing import Any

import numpy as np

from vla_rl.real._messages import StopKind
from vla_rl.real._node import Node, header, pose_fields, time_fields, vector_fields
from vla_rl.real._profile import COMMAND_TYPES, Profile
from vla_rl.real._state import ArmState
from vla_rl.real._tracking import SETTLED_SECONDS, Stillness

TICK = 0.025  # seconds between calls of `tick`
_HOLD_REPEATS = 3  # a driver may read best effort, so a hold is sent again
_ANSWER_SECONDS = 0.25  # within which a controller that is active moves the arm
_ARRIVAL_SECONDS = 1.0  # after which an arm is at its last target; a stall may take `timeouts.stall` more to show
_DISPLACED = 5  # in `Limits.unit`s


class Driver:
    """Moves the arm within its limits, or holds it. An arm at rest gets no command."""

    def __init__(self, node: Node, profile: Profile, state: ArmState) -> None:
        self._profile = profile
        self._state = state
        self._takes_twists = profile.command.type == "twist"
        self._publish = node.publisher(profile.command.topic, COMMAND_TYPES[profile.command.type])
        self.moving = False
        self._target = np.empty(0)  # the last that was sent
        self._sent_at = -math.inf
        self._holds_left = 0
        self._pulls = False  # whether the driver draws the arm to `_target`
        self._may_be_buffered = False  # whether an inactive controller may be keeping `_target` for later
        self._refreshed_at = -math.inf
        self._stillness = Stillness(profile.limits)

    @property
    def target(self) -> np.ndarray | None:
        """Where the arm should be, or None if that is not known."""
        return self._target if self._pulls else None

    @property
    def may_be_under_way(self) -> bool:
        """Whether the arm may not have reached the last target yet."""
        return time.monotonic() - self._sent_at < _ARRIVAL_SECONDS + self._profile.timeouts.stall

    def restart(self) -> None:
        """Start again from where the arm is. Others may have moved it."""
        self._pulls = False
        self._state.limiter.restart()

    def move(self, target: np.ndarray) -> np.ndarray:
        """Send the arm toward `target`, as far as the limits allow, and return the target that was sent."""
        self.moving = True
        self._pulls = True
        self._may_be_buffered = False
        self._holds_left = 0
        self._send(self._state.limiter.limit(target))
        return self._target

    def rest(self) -> None:
        """Let the arm come to rest. One that may bear a load keeps its target, since each new one would let it sink."""
        if not self.moving:
            return
        self.moving = False
        if not self._profile.keeps_target:
            self._hold()

    def stop(self, kind: StopKind) -> None:
        """Hold the arm where it is. One that ran from its target keeps it, since it would run from a new one too."""
        under_way = self.moving or (self._pulls and self.may_be_under_way)
        self.moving = False
        if not under_way:
            return
        if kind != "runaway" or self._takes_twists:
            self._hold()
        self._may_be_buffered = kind == "stalled" and self._profile.command.type == "pose"

    def tick(self) -> None:
        """Send again what must be repeated."""
        if self.moving and self._takes_twists:  # a twist has no end, so it is aimed anew
            self._send(self._state.limiter.limit(self._target))
        elif self._holds_left:
            self._holds_left -= 1
            self._send_hold()
        elif self._may_be_buffered and not self._state.reading_fault():
            self._refresh_buffered_target()

    def _refresh_buffered_target(self) -> None:
        """An inactive controller may keep our last pose, and jump to it when it is activated.

        So wherever others then put the arm, that pose is replaced. If the arm answers, the controller is active.
        """
        limits = self._profile.limits
        here = self._state.limiter.holding_target
        still_seconds = self._stillness.seconds(self._state.position)
        now = time.monotonic()
        if now - self._refreshed_at < _ANSWER_SECONDS:
            self._may_be_buffered = still_seconds >= SETTLED_SECONDS
            return
        displaced = (limits.distances(here, self._target) > _DISPLACED * limits.unit).any()
        if displaced and still_seconds >= SETTLED_SECONDS:
            self._refreshed_at = now
            self._send(here)

    def _hold(self) -> None:
        self._pulls = self._profile.keeps_target
        self._holds_left = _HOLD_REPEATS
        holding = self._state.limiter.holding_target
        grasps = self._profile.grasps
        # A gripper holds an object only while its target lies within it.
        self._target = np.where(grasps, self._target, holding) if grasps.any() else holding
        self._send_hold()

    def _send_hold(self) -> None:
        if self._takes_twists:
            self._send_twist(np.zeros(6))
        else:
            self._send(self._target)

    def _send(self, target: np.ndarray) -> None:
        profile = self._profile
        self._target = target
        self._sent_at = time.monotonic()
        if profile.command.type == "pose":
            self._publish({"header": self._header(), "pose": pose_fields(target)})
            return
        offset = profile.limits.offset(self._state.position, target)
        if self._takes_twists:
            velocity = offset * min(profile.actions.rate_hz, 1 / TICK)
            self._send_twist(profile.limits.shortened(velocity, profile.limits.speed))
        else:
            seconds_at_full_speed = float((np.abs(offset) / profile.limits.speed).max())
            self._send_trajectory(target, max(1 / profile.actions.rate_hz, seconds_at_full_speed))

    def _header(self) -> dict[str, Any]:
        return header(self._profile.frame, self._state.clock.nanoseconds())

    def _send_twist(self, velocity: np.ndarray) -> None:
        twist = {"linear": vector_fields(velocity[:3]), "angular": vector_fields(velocity[3:])}
        self._publish({"header": self._header(), "twist": twist})

    def _send_trajectory(self, angles: np.ndarray, seconds: float) -> None:
        point = {"positions": angles.tolist(), "time_from_start": time_fields(round(seconds * 1e9))}
        self._publish({"joint_names": self._profile.joints, "points": [point]})  # with no stamp, it starts at once
