"""The guard in a thread of this process, for every transport but ROS 2.

It dies with the process. That is safe only for a driver that takes positions, and holds the last one.
"""

import queue
import threading
import time

from vla_rl._adapters.robot import RobotAdapter
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl.real._bus import Bus
from vla_rl.real._driver import TICK
from vla_rl.real._guard import Guard
from vla_rl.real._profile import Profile
from vla_rl.real._robot_bridge import RobotBridge

_LAST_TICKS = 4  # so that the hold is sent, and sent again
_CLOSING_SECONDS = 5.0


class Station:
    """Runs a guard on `bus`. With a `robot`, it is also that robot's only caller."""

    def __init__(self, profile: Profile, bus: Bus, robot: RobotAdapter | None) -> None:
        self._node = bus.open_node()
        self.bridge = RobotBridge(self._node, profile, robot) if robot else None
        bridges = [self.bridge] if self.bridge else []
        self._guard = Guard(self._node, profile, lambda text: say(f"Guard: {text}"), interlocks=bridges)
        self.presses: queue.SimpleQueue[str] = queue.SimpleQueue()  # of the robot's buttons, for the pilot
        self._down: frozenset[str] | None = None
        self._arming = threading.Event()
        self._closing = threading.Event()
        self._was_armed = False
        if self.bridge:
            self.bridge.tick()
            fault = self.bridge.fault()
            if fault:
                raise UserError(f"The arm is not ready, and nothing was moved. {fault}.")
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def arm(self) -> None:
        """Arm the guard, at a person's request."""
        self._arming.set()

    def close(self) -> None:
        """Hold the arm, and end the thread."""
        self._closing.set()
        self._thread.join(_CLOSING_SECONDS)  # a driver may hang

    def _run(self) -> None:
        try:
            while not self._closing.is_set():
                self._tick()
        finally:
            self._guard.stop("the guard was shut down")
            for _ in range(_LAST_TICKS):
                self._tick()

    def _tick(self) -> None:
        due = time.monotonic() + TICK
        self._guard.tick()
        self._read_buttons()
        if self._arming.is_set() and not self._closing.is_set():
            self._arming.clear()
            self._guard.arm()
        self._hold_if_stopped()
        self._node.poll()
        while time.monotonic() < due:
            self._node.poll(due - time.monotonic())

    def _read_buttons(self) -> None:
        """Only a fresh press counts, but for stop. A button that is down from the start was not pressed."""
        if not self.bridge:
            return
        down = self.bridge.buttons
        pressed = frozenset() if self._down is None else down - self._down
        self._down = down
        if "stop" in down:
            self._guard.stop("the stop button was pressed")
            self._arming.clear()
        elif "arm" in pressed:
            self._arming.set()
        for name in pressed:
            self.presses.put(name)

    def _hold_if_stopped(self) -> None:
        """The guard holds the arm by a target, which it may be unable to work out if the robot cannot be read."""
        if self.bridge and self._was_armed and not self._guard.armed:
            self.bridge.hold()
        self._was_armed = self._guard.armed
