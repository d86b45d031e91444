"""The guard: the only thing that commands the driver. It runs beside it, and so outlives the policy and the network.

It starts stopped. Nothing on its command topic can arm it. Each command quotes the time of a status that the guard
sent since it was last armed, so an old one is known by the guard's own clock.
"""

import time
from collections.abc import Callable
from typing import Any

from vla_rl.real._driver import TICK, Driver
from vla_rl.real._messages import PROTOCOL, Command, Status, Stop, decode_command, encode
from vla_rl.real._node import JOY, TEXT, Node, Publish
from vla_rl.real._profile import Profile
from vla_rl.real._state import ArmState


class Guard:
    """Passes commands on to the driver while it is armed, and holds the arm at the first fault.

    Call `tick` every `TICK` seconds. `grip` sends a goal to the gripper's action, if the profile has one.
    """

    def __init__(self, node: Node, profile: Profile, log: Callable[[str], None], grip: Publish | None = None) -> None:
        self._node = node
        self._profile = profile
        self._digest = profile.digest
        self._log = log
        self._state = ArmState(node, profile)
        self._driver = Driver(node, profile, self._state)
        self._grip = grip
        if profile.gripper and profile.gripper.topic:
            self._grip = node.publisher(profile.gripper.topic, profile.gripper.type)

        self.armed_at: float | None = None
        self._stop_reason = "it has not been armed yet"
        self._commander: str | None = None
        self._commanded_at = 0.0
        self._gripper_closed: bool | None = None
        self._arm_button_down = True  # one that is stuck down at the start arms nothing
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
        refusal = "the arm is moving" if self._driver.moving else self._fault()
        if refusal:
            self._log(f"Not armed: {refusal}.")
            return refusal
        self.armed_at = time.monotonic()
        self._commander = None
        self._gripper_closed = None
        self._log("Armed.")
        return None

    def stop(self, reason: str) -> None:
        """Hold the arm where it is until it is armed again. The gripper keeps what it holds."""
        self._driver.hold()
        if self.armed:
            self.armed_at = None
            self._stop_reason = reason
            self._log(f"Stopped: {reason}.")

    def tick(self) -> None:
        """Look for faults, keep the driver supplied, and report at every other tick."""
        if self.armed:
            self._watch()
        self._driver.tick()
        self._ticks += 1
        if self._ticks % 2:
            self._report()

    def _watch(self) -> None:
        fault = self._fault()
        silence = time.monotonic() - self._commanded_at
        if fault:
            self.stop(fault)
        elif self._driver.moving and silence > self._profile.timeouts.watchdog - TICK:  # the next tick is too late
            self.stop("commands stopped coming")

    def _fault(self) -> str | None:
        topic = self._profile.command.topic
        if self._node.count_publishers(topic) > 1:
            return f"another node publishes on {topic}"
        return self._state.fault()

    def _report(self) -> None:
        status = Status(
            protocol=PROTOCOL,
            profile=self._digest,
            time=time.monotonic(),
            armed_at=self.armed_at,
            reason=None if self.armed else self._stop_reason,
            commander=self._commander,
        )
        self._publish_status(encode(status))

    def _on_command(self, message: Any) -> None:
        if not self.armed:
            return
        command = decode_command(message.data, self._profile.limits)
        if isinstance(command, Stop):
            self.stop(command.stop)
            return
        if not self._is_fresh(command):
            return
        if self._commander not in (None, command.commander):
            self.stop("a second commander sent a command")
            return
        fault = self._fault()
        if fault:
            self.stop(fault)
            return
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
            self._driver.hold()
            return
        self._driver.move(command.target)
        if command.closed is not None:
            self._set_gripper(command.closed)

    def _set_gripper(self, closed: bool) -> None:
        gripper = self._profile.gripper
        if gripper and self._grip and closed != self._gripper_closed:
            self._gripper_closed = closed
            self._grip(gripper.close if closed else gripper.open)

    def _on_joy(self, message: Any) -> None:
        assert self._profile.joy
        pressed = self._profile.joy.pressed(message)
        if "stop" in pressed:
            self.stop("the stop button was pressed")
        elif "arm" in pressed and not self._arm_button_down:
            self.arm()
        self._arm_button_down = "arm" in pressed
