"""The guard: the only thing that commands the driver. It runs beside it, and so outlives the policy and the network.

It starts stopped. Nothing on its command topic can arm it. Each command quotes the time of a status that the guard
sent since it was last armed, so an old one is known by the guard's own clock.
"""

import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from vla_rl.real._node import JOY, TEXT, ArmState, Node, header, pose_fields, vector_fields
from vla_rl.real._profile import COMMAND_TYPES, Profile

PROTOCOL = 1
TICK = 0.025  # seconds between calls of `tick`
_HOLD_TICKS = 4  # a driver may read best effort, so a hold is sent several times


class Guard:
    def __init__(
        self, node: Node, profile: Profile, log: Callable[[str], None], grip: Callable[[dict], None] | None = None
    ) -> None:
        """`grip` sends a goal to the gripper's action, if the profile has one."""
        self._node, self._profile, self._log, self._digest = node, profile, log, profile.digest
        self._arm = ArmState(node, profile)
        self._drive = node.publisher(profile.command["topic"], COMMAND_TYPES[profile.command["type"]])
        gripper = profile.gripper
        self._grip = node.publisher(gripper["topic"], gripper["type"]) if gripper and gripper["topic"] else grip
        self._report = node.publisher(profile.topic("status"), TEXT, reliable=False)
        node.subscribe(profile.topic("command"), TEXT, self._on_command, reliable=True, depth=4)
        if profile.joy:
            node.subscribe(profile.joy["topic"], JOY, self._on_joy, reliable=False, depth=16)
        self.armed_at: float | None = None
        self._reason = "it has not been armed yet"
        self._commander: str | None = None
        self._target: np.ndarray | None = None  # None at rest
        self._held: tuple[np.ndarray, int] | None = None  # and how many more times to send it
        self._closed: bool | None = None
        self._heard, self._ticks = 0.0, 0
        self._arm_button_down = True  # one that is stuck down at the start arms nothing

    def arm(self) -> str | None:
        """For a person to call. Returns the cause, if it is refused."""
        if refusal := "the arm is moving" if self._target is not None else self._fault():
            self._log(f"Not armed: {refusal}.")
            return refusal
        self.armed_at, self._commander, self._closed = time.monotonic(), None, None
        self._log("Armed.")
        return None

    def stop(self, reason: str) -> None:
        """Hold the arm where it is until it is armed again. The gripper keeps what it holds."""
        self._rest()
        if self.armed_at is not None:
            self.armed_at, self._reason = None, reason
            self._log(f"Stopped: {reason}.")

    def tick(self) -> None:
        now = time.monotonic()
        if self.armed_at is not None and (fault := self._fault()):
            self.stop(fault)
        if self._target is not None and now - self._heard > self._profile.timeouts["watchdog"] - TICK:
            self.stop("commands stopped coming")
        if self._target is not None and self._profile.command["type"] == "twist":
            self._send(self._arm.limiter.limit(self._target))  # a twist has no end, so it is aimed anew
        elif self._held:
            self._hold(*self._held)
        self._ticks += 1
        if self._ticks % 2:
            status = {"protocol": PROTOCOL, "profile": self._digest, "time": now, "armed_at": self.armed_at}
            status |= {"reason": None if self.armed_at else self._reason, "commander": self._commander}
            self._report({"data": json.dumps(status)})

    def _fault(self) -> str | None:
        if self._node.count_publishers(topic := self._profile.command["topic"]) > 1:
            return f"another node publishes on {topic}"
        return self._arm.fault()

    def _on_command(self, message: Any) -> None:
        if self.armed_at is None:
            return
        try:
            command = json.loads(message.data)
            if "stop" in command:  # from anyone, however old
                return self.stop(str(command["stop"])[:200])
            commander, quoted, closed = str(command["commander"]), float(command["time"]), command["closed"]
            target = None if command["target"] is None else self._sound(np.array(command["target"], float))
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
            return self.stop("a command was malformed, or held NaN")
        now = time.monotonic()
        if not max(self.armed_at, now - self._profile.timeouts["watchdog"]) <= quoted <= now:
            return None
        if fault := self._fault() if self._commander in (None, commander) else "a second commander sent a command":
            return self.stop(fault)
        self._commander, self._heard = commander, now
        if target is None:
            return self._rest()
        self._target, self._held = self._arm.limiter.limit(target), None
        self._send(self._target)
        if self._grip and self._profile.gripper and isinstance(closed, bool) and closed != self._closed:
            self._closed = closed
            self._grip(self._profile.gripper["close" if closed else "open"])
        return None

    def _sound(self, target: np.ndarray) -> np.ndarray:
        limits = self._profile.limits
        if target.shape != (len(limits.step) + limits.cartesian,) or not np.isfinite(target).all():
            raise ValueError
        if limits.cartesian and not 0.99 < np.linalg.norm(target[3:]) < 1.01:
            raise ValueError
        return target

    def _on_joy(self, message: Any) -> None:
        buttons = self._profile.joy["buttons"] if self._profile.joy else {}
        down = {name for name, number in buttons.items() if number < len(message.buttons) and message.buttons[number]}
        if "stop" in down:
            self.stop("the stop button was pressed")
        elif "arm" in down and not self._arm_button_down:
            self.arm()
        self._arm_button_down = "arm" in down

    def _rest(self) -> None:
        """An arm that we are not moving gets no command, so that other tools can use it."""
        if self._target is not None:
            self._target = None
            self._hold(self._arm.position, _HOLD_TICKS)

    def _hold(self, position: np.ndarray, times: int) -> None:
        self._held = (position, times - 1) if times > 1 else None
        self._send(self._arm.position if self._profile.command["type"] == "twist" else position)

    def _send(self, target: np.ndarray) -> None:
        profile, limits, rate = self._profile, self._profile.limits, self._profile.actions["rate_hz"]
        if profile.command["type"] == "pose":
            self._drive({"header": header(profile.frame), "pose": pose_fields(target)})
            return
        offset = limits.offset(self._arm.position, target)
        if profile.command["type"] == "twist":
            speed = limits.shortened(offset * min(rate, 1 / TICK), limits.speed)
            twist = {"linear": vector_fields(speed[:3]), "angular": vector_fields(speed[3:])}
            self._drive({"header": header(profile.frame), "twist": twist})
        else:  # a trajectory with no stamp starts at once
            seconds = max(1 / rate, float((np.abs(offset) / limits.speed).max()))
            point = {"positions": target.tolist(), "time_from_start": header(seconds=seconds)["stamp"]}
            self._drive({"joint_names": profile.joints, "points": [point]})
