"""Whether the controller moves the tool that the profile measures.

If it moves another, the first pose that is sent takes the arm across the distance between them, and no command can
take that back. So this is settled before the guard is armed, and without motion.
"""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

from vla_rl.real._node import Node
from vla_rl.real._profile import Profile

_GET_PARAMETERS = "rcl_interfaces/srv/GetParameters"
_POLL_SECONDS = 0.5


class Tool:
    """What the controller says of its tool. `pose_is_controllers` tells whether its own node publishes `pose`."""

    def __init__(self, node: Node, profile: Profile, pose_is_controllers: Callable[[], bool]) -> None:
        self._profile = profile
        self._pose_is_controllers = pose_is_controllers
        self._frames = dict.fromkeys(profile.command.tool_parameters, "")  # by the node whose parameter names it
        self._asked_at = -math.inf
        self._questions = [
            node.service_client(
                f"{owner}/get_parameters", _GET_PARAMETERS, functools.partial(self._receive, owner), {"names": [name]}
            )
            for owner, name in profile.command.tool_parameters.items()
        ]

    def tick(self) -> None:
        """Ask for the parameters again, if it is time."""
        now = time.monotonic()
        if now - self._asked_at >= _POLL_SECONDS:
            self._asked_at = now
            for ask in self._questions:
                ask()

    def fault(self) -> str | None:
        """Return why the two tools may differ, if there is a reason."""
        command = self._profile.command
        for owner, frame in self._frames.items():
            if not frame:
                return f"{owner} has told no {command.tool_parameters[owner]} (command.tool_parameters)"
        if len(set(self._frames.values())) > 1:
            named = " and ".join(f"{owner} has {frame!r}" for owner, frame in self._frames.items())
            return f"the tools differ: {named} (command.tool_parameters)"
        if command.type != "pose" or command.feedback or self._frames or self._pose_is_controllers():
            return None
        return (
            f"{self._profile.pose} may be of another tool than {command.topic} moves. "
            "Give the controller's own pose topic as command.feedback"
        )

    def _receive(self, owner: str, answer: Any) -> None:
        self._frames[owner] = answer.values[0].string_value if answer.values else ""
