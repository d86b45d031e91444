"""What the arm's own driver says of its hardware and its controller, on which the guard's arming depends."""

import time
from typing import Any

from vla_rl.real._node import Node
from vla_rl.real._profile import InterlockSection

_POLL_SECONDS = 0.1


class Interlock:
    """Follows one field of a topic, or of a service's answers."""

    def __init__(self, node: Node, section: InterlockSection, timeout: float) -> None:
        self._section = section
        self._timeout = timeout
        self._source = section.topic or section.service or ""
        self._value: Any = None
        self._heard_at: float | None = None
        self._asked_at = 0.0
        self._tripped: str | None = None  # a fault that has passed, and that nobody has seen yet
        self._ask = None
        if section.service:
            self._ask = node.service_client(section.service, section.type, self._receive, {})
        elif section.latched:
            node.subscribe_latched(self._source, section.type, self._receive)
        else:
            node.subscribe(self._source, section.type, self._receive, reliable=False, depth=4)

    def tick(self) -> None:
        """Ask the service again, if it is time."""
        now = time.monotonic()
        if self._ask and now - self._asked_at >= _POLL_SECONDS:
            self._asked_at = now
            self._ask()

    def fault(self) -> str | None:
        """Return why the arm cannot be commanded, if there is a reason now, or was one since the last call."""
        fault = self._present_fault() or self._tripped
        self._tripped = None
        return fault

    def _present_fault(self) -> str | None:
        section = self._section
        if self._heard_at is None:
            return f"{self._source} has told nothing yet (interlocks.{section.name})"
        if not section.latched and time.monotonic() - self._heard_at > self._timeout:
            return f"{self._source} is silent (interlocks.{section.name})"
        if self._value not in section.allowed:
            seen = "missing" if self._value is None else repr(self._value)
            allowed = " or ".join(map(repr, section.allowed))
            return f"{section.field} of {self._source} is {seen}, not {allowed} (interlocks.{section.name})"
        return None

    def _receive(self, message: Any) -> None:
        self._value = _read_field(message, self._section.field)
        self._heard_at = time.monotonic()
        self._tripped = self._present_fault() or self._tripped


def _read_field(message: Any, path: str) -> bool | int | str | None:
    """Follow a dotted path. In a list, a part picks the entry of that `name`. None if it leads to no plain value."""
    value = message
    for part in path.split("."):
        if isinstance(value, list):
            value = next((entry for entry in value if getattr(entry, "name", None) == part), None)
        else:
            value = getattr(value, part, None)
    return value if isinstance(value, bool | int | str) else None
