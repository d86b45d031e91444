"""ROS 2 through rclpy, for the guard. rclpy is imported only when it is used, so that its absence can be reported."""

import functools
import importlib
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from vla_rl._support.errors import UserError
from vla_rl.real._node import Publish

_PENDING_REQUESTS = 10  # older ones are given up
_GOAL_SECONDS = 2.0
_ABORTED = 6  # in action_msgs/msg/GoalStatus


class RclpyNode:
    """An rclpy node as a `Node`."""

    def __init__(self, node: Any) -> None:
        self._node = node

    def subscribe(self, topic: str, kind: str, callback: Callable[[Any], None], *, reliable: bool, depth: int) -> None:
        """Call `callback` with each new message."""
        self._node.create_subscription(ros_type(kind), topic, callback, _qos(reliable, depth))

    def subscribe_latched(self, topic: str, kind: str, callback: Callable[[Any], None]) -> None:
        """Call `callback` with a topic's stored message, and then with each new one."""
        from rclpy.qos import DurabilityPolicy

        qos = _qos(reliable=True, depth=4)
        qos.durability = DurabilityPolicy.TRANSIENT_LOCAL
        self._node.create_subscription(ros_type(kind), topic, callback, qos)

    def service_client(self, name: str, kind: str, callback: Callable[[Any], None]) -> Callable[[], None]:
        """Return a function that sends an empty request, without waiting. `callback` gets each answer."""
        service = ros_type(kind)
        client = self._node.create_client(service, name)
        requests: deque[Any] = deque()

        def ask() -> None:
            if len(requests) >= _PENDING_REQUESTS:
                client.remove_pending_request(requests.popleft())
            if client.service_is_ready():
                requests.append(client.call_async(service.Request()))
                requests[-1].add_done_callback(lambda done: callback(done.result()))

        return ask

    def publisher(self, topic: str, kind: str, *, reliable: bool = True, depth: int = 1) -> Publish:
        """Return a function that publishes a message."""
        message_type = ros_type(kind)
        publisher = self._node.create_publisher(message_type, topic, _qos(reliable, depth))
        return lambda fields: publisher.publish(filled(message_type(), fields))

    def count_publishers(self, topic: str) -> int:
        """Return how many publishers a topic has."""
        return self._node.count_publishers(topic)

    def offer_trigger(self, name: str, act: Callable[[], str | None]) -> None:
        """Offer a Trigger service. `act` returns None, or the cause of its refusal."""

        def answer(request: Any, response: Any) -> Any:
            refusal = act()
            response.success = refusal is None
            response.message = refusal or ""
            return response

        self._node.create_service(ros_type("std_srvs/srv/Trigger"), name, answer)


class GripperAction:
    """A gripper's action, which gets one goal at a time. `on_failure` gets the cause of a goal that fails."""

    def __init__(self, node: Any, name: str, kind: str, on_failure: Callable[[str], None]) -> None:
        from rclpy.action import ActionClient

        self._name = name
        self._type = ros_type(kind)
        self._client = ActionClient(node, self._type, name)
        self._on_failure = on_failure
        self._goals = 0
        self._busy_until = 0.0

    def is_busy(self) -> bool:
        """Return whether the last goal is still under way. One that takes too long may be replaced."""
        return time.monotonic() < self._busy_until

    def send(self, fields: dict[str, Any]) -> None:
        """Send a goal."""
        if not self._client.server_is_ready():
            self._on_failure(f"{self._name} has no action server")
            return
        self._goals += 1
        self._busy_until = time.monotonic() + _GOAL_SECONDS
        answer = self._client.send_goal_async(filled(self._type.Goal(), fields))
        answer.add_done_callback(functools.partial(self._on_answer, self._goals))

    def _on_answer(self, number: int, answer: Any) -> None:
        goal = answer.result()
        if goal.accepted:
            goal.get_result_async().add_done_callback(functools.partial(self._on_result, number))
        else:
            self._busy_until = 0.0
            self._on_failure(f"{self._name} refused a goal")

    def _on_result(self, number: int, answer: Any) -> None:
        if number != self._goals:
            return
        self._busy_until = 0.0
        outcome = answer.result()
        # ros2_control's grippers abort a goal when they close on an object, and say that they stalled.
        if outcome.status == _ABORTED and not getattr(outcome.result, "stalled", False):
            self._on_failure(f"{self._name} aborted a goal")


def ros_type(name: str) -> Any:
    """Return the class of a type such as sensor_msgs/msg/Joy."""
    module, _, kind = name.replace("/", ".").rpartition(".")
    found = getattr(importlib.import_module(module), kind, None)
    if found is None:
        raise UserError(f"There is no type {name}. Mend the profile.")
    return found


def filled(message: Any, fields: dict[str, Any]) -> Any:
    """Return `message`, with these fields set."""
    for name, value in fields.items():
        declared = message.get_fields_and_field_types()[name]
        kind = declared.removeprefix("sequence<").removesuffix(">")
        if isinstance(value, dict):
            value = filled(getattr(message, name), value)
        elif "/" in kind:
            item_type = ros_type(kind.replace("/", "/msg/"))
            value = [filled(item_type(), item) for item in value]
        elif kind in ("double", "float"):  # YAML's 0 is an int, which rclpy refuses
            value = list(map(float, value)) if isinstance(value, list) else float(value)
        setattr(message, name, value)
    return message


def _qos(reliable: bool, depth: int) -> Any:
    from rclpy.qos import QoSProfile, ReliabilityPolicy

    reliability = ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT
    return QoSProfile(depth=depth, reliability=reliability)
