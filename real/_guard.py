"""The guard: the only thing that commands the driver. It runs beside it, and so outlives the policy and the network.

It starts stopped. Nothing on its command topic can arm it. Each command quotes the time of a status that the guard
sent since it was last armed, so an old one is known by the guard's own clock.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from vla_rl.real._driver import TICK, Driver
from vla_rl.real._interlocks import Interlock
from vla_rl.real._messages import PROTOCOL, Command, Status, Stop, StopKind, decode_command, encode
from vla_rl.real._node import JOY, TEXT, Node
from vla_rl.real._profile import Profile
from vla_rl.real._state import ArmState
from vla_rl.real._tool import Tool
from vla_rl.real._tracking import Tracking


class Watch(Protocol):
    """Something beside the profile's interlocks that may forbid motion."""

    def tick(self) -> None:
        """Look again."""

    def fault(self) -> str | None:
        """Return why the arm cannot be commanded, if there is a reason."""


class Guard:
    """Passes commands on to the driver while it is armed, and holds the arm at the first fault.

    Call `tick` every `TICK` seconds. `grip` closes or opens a gripper that has an action or a service, and is not
    called while `grip_is_busy`. `pose_is_controllers` tells whether the controller's own node publishes the pose.
    """

    def __init__(
        self,
        node: Node,
        profile: Profile,
        log: Callable[[str], None],
        grip: Callable[[bool], None] | None = None,
        grip_is_busy: Callable[[], bool] = lambda: False,
        interlocks: Sequence[Watch] = (),
        pose_is_controllers: Callable[[], bool] = lambda: False,
    ) -> None:
        self._node = node
        self._profile = profile
        self._digest = profile.digest
        self._log = log
        self._state = ArmState(node, profile)
        self._driver = Driver(node, profile, self._state)
        self._tracking = Tracking(profile, self._state)
        self._interlocks: list[Watch] = [Interlock(node, each, profile.timeouts.data) for each in profile.interlocks]
        self._interlocks += interlocks
        self._tool = Tool(node, profile, pose_is_controllers)
        self._grip = grip
        self._grip_is_busy = grip_is_busy
        gripper = profile.gripper
        if gripper and gripper.topic:
            publish = node.publisher(gripper.topic, gripper.type)
            self._grip = lambda closed: publish(gripper.fields(closed))

        self.armed_at: float | None = None
        self._stop_reason = "it has not been armed yet"
        self._commander: str | None = None
        self._commanded_at = 0.0
        self._gripper_closed: bool | None = None
        self._arm_button_down = True  # one that is stuck down at the start arms nothing
        self._joy_heard_at = -math.inf
        self._ticks = 0

        self._publish_status = node.publisher(profile.topic("status"), TEXT, reliable=False)
        node.subscribe(profile.topic("command"), TEXT, self._on_command, reliable=True, depth=4)
        if profile.joy:
            node.subscribe(profile.joy.topic, JOY, self._on_joy, reliable=False, depth=16)

    @property
    def armed(self) -> bool:
        """Whether commands are obeyed."""
        return self.armed_at is not None

    def arm(self) -> str | None:
        """Arm the guard, at a person's request. Return the cause, if that is refused."""
        refusal = self._refusal()
        if refusal:
            self._log(f"{'Still armed' if self.armed else 'Not armed'}: {refusal}.")
            return refusal
        self.armed_at = time.monotonic()
        self._commander = None
        self._gripper_closed = None
        self._driver.restart()
        self._tracking.restart()
        self._log("Armed.")
        return None

    def stop(self, reason: str, kind: StopKind = "ordinary") -> None:
        """Hold the arm where it is until it is armed again. The gripper keeps what it holds."""
        if not self.armed:
            return
        self._driver.stop(kind)
        self.armed_at = None
        self._stop_reason = reason
        self._log(f"Stopped: {reason}.")

    def tick(self) -> None:
        """Look for faults, keep the driver supplied, and report at every other tick."""
        for interlock in self._interlocks:
            interlock.tick()
        if self.armed:
            self._stop_at(self._fault() or self._silence())
        else:
            self._tool.tick()
        self._stop_at(self._tracking_fault())
        self._driver.tick()
        self._ticks += 1
        if self._ticks % 2:
            self._report()

    def _stop_at(self, fault: Stop | None) -> None:
        if fault:
            self.stop(fault.stop, fault.kind)

    def _refusal(self) -> str | None:
        if self._driver.moving:
            return "the arm is moving"
        fault = self._fault()
        self._stop_at(fault)
        return fault.stop if fault else self._tool.fault() or self._state.tool_fault()

    def _fault(self) -> Stop | None:
        """What forbids any motion."""
        profile = self._profile
        if self._node.count_publishers(profile.command.topic) > 1:
            return Stop(f"another node publishes on {profile.command.topic}")
        driver_fault = self._interlock_fault() or self._state.reading_fault()
        if driver_fault:
            return Stop(driver_fault, "stalled")
        joy_silence = time.monotonic() - self._joy_heard_at
        if profile.joy and "stop" in profile.joy.buttons and joy_silence > profile.timeouts.data:
            return Stop(f"{profile.joy.topic} is silent, so its stop button is dead")
        state_fault = self._state.fault()
        return Stop(state_fault) if state_fault else None

    def _interlock_fault(self) -> str | None:
        faults = [interlock.fault() for interlock in self._interlocks]
        return next(filter(None, faults), None)

    def _silence(self) -> Stop | None:
        seconds = time.monotonic() - self._commanded_at
        if self._driver.moving and seconds > self._profile.timeouts.watchdog - TICK:  # the next tick is too late
            return Stop("commands stopped coming")
        return None

    def _tracking_fault(self) -> Stop | None:
        """The arm is also followed for a moment after a stop, since its sag shows as it settles."""
        target = self._driver.target
        if target is None or not (self.armed or self._driver.may_be_under_way):
            self._tracking.restart()
            return None
        return self._tracking.check(target)

    def _report(self) -> None:
        status = Status(
            protocol=PROTOCOL,
            profile=self._digest,
            time=time.monotonic(),
            armed_at=self.armed_at,
            reason=None if self.armed else self._stop_reason,
            commander=self._commander,
            interlock=None if self.armed else self._interlock_fault() or self._tool.fault(),
            sag=self._state.limiter.sag.tolist(),
        )
        self._publish_status(encode(status))

    def _on_command(self, message: Any) -> None:
        if not self.armed:
            return
        command = decode_command(message.data, self._profile.limits)
        if isinstance(command, Stop):
            self._stop_at(command)
            return
        if not self._is_fresh(command):
            return
        if self._commander not in (None, command.commander):
            self.stop("a second commander sent a command")
            return
        self._stop_at(self._fault())
        if self.armed:
            self._obey(command)

    def _is_fresh(self, command: Command) -> bool:
        """Whether it was made since the last arming, and within the watchdog's time."""
        assert self.armed_at is not None
        now = time.monotonic()
        oldest = max(self.armed_at, now - self._profile.timeouts.watchdog)
        return oldest <= command.time <= now

    def _obey(self, command: Command) -> None:
        self._commander = command.commander
        self._commanded_at = time.monotonic()
        if command.target is None:
            self._driver.rest()
            return
        self._tracking.note_command(self._driver.move(command.target))
        if command.closed is not None:
            self._set_gripper(command.closed)

    def _set_gripper(self, closed: bool) -> None:
        if self._grip and closed != self._gripper_closed and not self._grip_is_busy():
            self._gripper_closed = closed
            self._grip(closed)

    def _on_joy(self, message: Any) -> None:
        assert self._profile.joy
        self._joy_heard_at = time.monotonic()
        pressed = self._profile.joy.pressed(message)
        if "stop" in pressed:
            self.stop("the stop button was pressed")
        elif "arm" in pressed and not self._arm_button_down:
            self.arm()
        self._arm_button_down = "arm" in pressed
