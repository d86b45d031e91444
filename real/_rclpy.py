"""ROS 2 through rclpy, for the guard. rclpy is imported only when it is used, so that its absence can be reported."""

import importlib
from collections.abc import Callable
from typing import Any

from vla_rl.real._node import Publish


class RclpyNode:
    """An rclpy node as a `Node`."""

    def __init__(self, node: Any) -> None:
        self._node = node

    def subscribe(self, topic: str, kind: str, callback: Callable[[Any], None], *, reliable: bool, depth: int) -> None:
        """Call `callback` with each new message."""
        self._node.create_subscription(ros_type(kind), topic, callback, _qos(reliable, depth))

    def publisher(self, topic: str, kind: str, *, reliable: bool = True, depth: int = 1) -> Publish:
        """Return a function that publishes a message."""
        message_type = ros_type(kind)
        publisher = self._node.create_publisher(message_type, topic, _qos(reliable, depth))
        return lambda fields: publisher.publish(filled(message_type(), fields))

    def count_publishers(self, topic: str) -> int:
        """Return how many publishers a topic has."""
        return self._node.count_publishers(topic)

    def action_client(self, name: str, kind: str, on_failure: Callable[[str], None]) -> Publish:
        """Return a function that sends a goal. `on_failure` gets the cause, if the goal is not taken."""
        from rclpy.action import ActionClient

        action = ros_type(kind)
        client = ActionClient(self._node, action, name)

        def on_answer(future: Any) -> None:
            if not future.result().accepted:
                on_failure(f"{name} refused a goal")

        def send(fields: dict[str, Any]) -> None:
            if client.server_is_ready():
                client.send_goal_async(filled(action.Goal(), fields)).add_done_callback(on_answer)
            else:
                on_failure(f"{name} has no action server")

        return send

    def offer_trigger(self, name: str, act: Callable[[], str | None]) -> None:
        """Offer a Trigger service. `act` returns None, or the cause of its refusal."""

        def answer(request: Any, response: Any) -> Any:
            refusal = act()
            response.success = refusal is None
            response.message = refusal or ""
            return response

        self._node.create_service(ros_type("std_srvs/srv/Trigger"), name, answer)


def ros_type(name: str) -> Any:
    """Return the class of a type such as sensor_msgs/msg/Joy."""
    module, _, kind = name.replace("/", ".").rpartition(".")
    return getattr(importlib.import_module(module), kind)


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
