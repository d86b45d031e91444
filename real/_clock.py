"""The clock that an arm's messages are stamped by. Time-outs never use it, so a simulator that pauses stops the arm."""

import math
import time
from typing import Any

from vla_rl.real._node import Node
from vla_rl.real._profile import Profile

CLOCK_TOPIC = "/clock"
CLOCK = "rosgraph_msgs/msg/Clock"


class Clock:
    """This computer's time, or with `use_sim_time` the simulator's."""

    def __init__(self, node: Node, profile: Profile) -> None:
        self._profile = profile
        self._simulated = 0  # nanoseconds
        self._changed_at = -math.inf
        if profile.use_sim_time:
            node.subscribe(CLOCK_TOPIC, CLOCK, self._receive, reliable=False, depth=1)

    def nanoseconds(self) -> int:
        """Return the time."""
        return self._simulated if self._profile.use_sim_time else time.time_ns()

    def seconds(self) -> float:
        """Return the time."""
        return self.nanoseconds() / 1e9

    def fault(self) -> str | None:
        """Return why stamps cannot be judged, if there is a reason."""
        stands = time.monotonic() - self._changed_at > self._profile.timeouts.data
        return f"{CLOCK_TOPIC} stands still" if self._profile.use_sim_time and stands else None

    def _receive(self, message: Any) -> None:
        nanoseconds = message.clock.sec * 10**9 + message.clock.nanosec
        if nanoseconds != self._simulated:
            self._simulated = nanoseconds
            self._changed_at = time.monotonic()


class Freshness:
    """How old a stream's newest data is."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._stamp = 0.0
        self._changed_at = -math.inf

    def note(self, stamp: float) -> None:
        """Take the stamp of a message that has just come."""
        if stamp != self._stamp:
            self._stamp = stamp
            self._changed_at = time.monotonic()

    @property
    def age(self) -> float:
        """Seconds by its stamp, or since the stamp last changed, whichever is worse."""
        return max(time.monotonic() - self._changed_at, self._clock.seconds() - self._stamp)
