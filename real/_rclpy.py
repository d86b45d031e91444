"""ROS 2 through rclpy, for the guard. rclpy is imported only when it is used, so that its absence can be reported."""

import functools
import importlib
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from vla_rl._support.errors import UserError
from vla_rl.real._node import Ask, Publish
from vla_rl.real._profile import GripperSection

_PENDING_REQUESTS = 10  # older ones are given up
_GOAL_SECONDS = 2.0
_UNKNOWN_NODE = "_NODE_NAME_UNKNOWN_"  # rmw's name for one that is not yet discovered, or is no ROS node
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

    def service_client(self, name: str, kind: str, callback: Callable[[Any], None], request: dict[str, Any]) -> Ask:
        """Return a function that sends a request with these fields, without waiting. `callback` gets each answer."""
        service = ros_type(kind)
        client = self._node.create_client(service, name)
        requests: deque[Any] = deque()

        def ask() -> None:
            if len(requests) >= _PENDING_REQUESTS:
                client.remove_pending_request(requests.popleft())
            if client.service_is_ready():
                requests.append(client.call_async(filled(service.Request(), request)))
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

    def is_one_node(self, subscribed: str, published: str) -> bool:
        """Return whether every publisher of one topic is a node that subscribes to the other."""

        def names(endpoints: list[Any]) -> set[tuple[str, str]]:
            return {(each.node_namespace, each.node_name) for each in endpoints}

        subscribers = names(self._node.get_subscriptions_info_by_topic(subscribed))
        publishers = names(self._node.get_publishers_info_by_topic(published))
        all_known = all(name != _UNKNOWN_NODE for _, name in publishers)
        return bool(publishers) and all_known and publishers <= subscribers

    def offer_trigger(self, name: str, act: Callable[[], str | None]) -> None:
        """Offer a Trigger service. `act` returns None, or the cause of its refusal."""

        def answer(request: Any, response: Any) -> Any:
            refusal = act()
            response.success = refusal is None
            response.message = refusal or ""
            return response

        self._node.create_service(ros_type("std_srvs/srv/Trigger"), name, answer)


class _Request(NamedTuple):
    client: Any
    answer: Any  # a future
    deadline: float


class GripperAction:
    """A gripper's action, which gets one goal at a time. `on_failure` gets the cause of a goal that fails."""

    def __init__(self, node: Any, gripper: GripperSection, on_failure: Callable[[str], None]) -> None:
        from rclpy.action import ActionClient

        self._gripper = gripper
        self._name = gripper.action
        self._type = ros_type(gripper.type)
        self._client = ActionClient(node, self._type, gripper.action)
        self._on_failure = on_failure
        self._goals = 0
        self._busy_until = 0.0

    def is_busy(self) -> bool:
        """Return whether the last goal is still under way. One that takes too long may be replaced."""
        return time.monotonic() < self._busy_until

    def send(self, closed: bool) -> None:
        """Send the goal that closes it, or that opens it."""
        if not self._client.server_is_ready():
            self._on_failure(f"{self._name} has no action server")
            return
        self._goals += 1
        self._busy_until = time.monotonic() + _GOAL_SECONDS
        answer = self._client.send_goal_async(filled(self._type.Goal(), self._gripper.fields(closed)))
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


class GripperService:
    """A gripper's services, which get one request at a time. `on_failure` gets the cause of a request that fails."""

    def __init__(self, node: Any, gripper: GripperSection, on_failure: Callable[[str], None]) -> None:
        assert gripper.service
        self._gripper = gripper
        self._type = ros_type(gripper.type)
        self._clients = {motion: node.create_client(self._type, name) for motion, name in gripper.service.items()}
        self._on_failure = on_failure
        self._waiting: _Request | None = None

    def is_busy(self) -> bool:
        """Return whether the last request is still unanswered."""
        return self._waiting is not None

    def send(self, closed: bool) -> None:
        """Ask it to close, or to open."""
        client = self._clients["close" if closed else "open"]
        answer = client.call_async(filled(self._type.Request(), self._gripper.fields(closed)))
        self._waiting = _Request(client, answer, time.monotonic() + _GOAL_SECONDS)

    def tick(self) -> None:
        """Look for the answer."""
        if self._waiting is None:
            return
        client, answer, deadline = self._waiting
        if answer.done():
            self._waiting = None
            if not getattr(answer.result(), "success", True):
                self._on_failure(f"{client.srv_name} reported a failure")
        elif time.monotonic() > deadline:
            self._waiting = None
            client.remove_pending_request(answer)
            self._on_failure(f"{client.srv_name} did not answer within {_GOAL_SECONDS:g} s")

    def fault(self) -> str | None:
        """Return which service has no server, if one has none."""
        missing = [client.srv_name for client in self._clients.values() if not client.service_is_ready()]
        return f"the gripper's service {missing[0]} has no server" if missing else None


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
