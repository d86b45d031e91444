"""Topics within this process. On them the guard and the link meet an arm that has no ROS 2, and neither can tell."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from vla_rl._support.errors import UserError
from vla_rl.real._node import Ask, Endpoint, Publish


class Bus:
    """Hands each message to every node that subscribes to its topic. A node that nobody holds has left."""

    def __init__(self) -> None:
        self._nodes: weakref.WeakSet[BusNode] = weakref.WeakSet()
        self._lock = threading.Lock()

    def open_node(self) -> "BusNode":
        """Return a new node."""
        node = BusNode(self)
        with self._lock:
            self._nodes.add(node)
        return node

    def deliver(self, topic: str, message: Any) -> None:
        """Queue a message for its subscribers. Any thread may call this."""
        for node in self._present():
            node.receive(topic, message)

    def listen(self, topic: str, kind: str) -> None:
        """Note that a node has subscribed. A bus that reaches further fetches the topic from there."""

    def publisher(self, topic: str, kind: str) -> Publish:
        """Return a function that publishes a message."""
        return lambda fields: self.deliver(topic, _message(fields))

    def endpoints(self) -> list[Endpoint]:
        """Return every node's publishers and subscriptions."""
        return [endpoint for node in self._present() for endpoint in node.own_endpoints]

    def count_publishers(self, topic: str) -> int:
        """Return how many publishers a topic has."""
        return sum(endpoint.publishes and endpoint.topic == topic for endpoint in self.endpoints())

    def _present(self) -> list["BusNode"]:
        with self._lock:
            return list(self._nodes)


class BusNode:
    """A `PolledNode`. Like ROS, it keeps only the newest `depth` messages of a subscription."""

    def __init__(self, bus: Bus) -> None:
        self.own_endpoints: tuple[Endpoint, ...] = ()
        self._bus = bus
        self._subscriptions: tuple[tuple[str, deque[Any], Callable[[Any], None]], ...] = ()
        self._has_news = threading.Event()

    def subscribe(self, topic: str, kind: str, callback: Callable[[Any], None], *, reliable: bool, depth: int) -> None:
        """Have `poll` call `callback` with each new message."""
        self._subscriptions += ((topic, deque(maxlen=depth), callback),)
        self.own_endpoints += (Endpoint(topic, kind, publishes=False),)
        self._bus.listen(topic, kind)

    def subscribe_latched(self, topic: str, kind: str, callback: Callable[[Any], None]) -> None:
        """As `subscribe`. In ROS 1 it is the publisher that latches."""
        self.subscribe(topic, kind, callback, reliable=True, depth=4)

    def service_client(self, name: str, kind: str, callback: Callable[[Any], None], request: dict[str, Any]) -> Ask:
        """Refuse: a bus has only topics."""
        raise UserError(f"Only ROS 2's guard can call {name}. Give the interlock a topic.")

    def publisher(self, topic: str, kind: str, *, reliable: bool = True, depth: int = 1) -> Publish:
        """Return a function that publishes a message."""
        self.own_endpoints += (Endpoint(topic, kind, publishes=True),)
        return self._bus.publisher(topic, kind)

    def receive(self, topic: str, message: Any) -> None:
        """Queue a message, if this node subscribes to its topic."""
        for subscribed, queue, _ in self._subscriptions:
            if subscribed == topic:
                queue.append(message)
                self._has_news.set()

    def poll(self, seconds: float = 0.0) -> None:
        """Hand over what has come, after waiting this long at most for anything to come."""
        self._has_news.wait(max(seconds, 0))
        self._has_news.clear()
        for _, queue, callback in self._subscriptions:
            for _ in range(len(queue)):
                callback(queue.popleft())

    def endpoints(self) -> list[Endpoint]:
        """Return the publishers and subscriptions on the bus."""
        return self._bus.endpoints()

    def count_publishers(self, topic: str) -> int:
        """Return how many publishers a topic has."""
        return self._bus.count_publishers(topic)


def _message(fields: Any) -> Any:
    if isinstance(fields, dict):
        return SimpleNamespace(**{name: _message(value) for name, value in fields.items()})
    return [_message(item) for item in fields] if isinstance(fields, list) else fields
