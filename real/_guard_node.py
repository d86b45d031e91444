"""The guard as an rclpy node, for the robot's computer. `vla-rl guard` packs it with a profile."""

import importlib
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from vla_rl._support.errors import UserError
from vla_rl.real._guard import TICK, Guard
from vla_rl.real._node import Publish
from vla_rl.real._operator import has_keyboard
from vla_rl.real._profile import Profile, make_profile

TERMINAL = "Type arm and Enter to arm; Enter alone stops."


def main(values: dict[str, Any]) -> int:
    try:
        _run(make_profile(values))
    except ModuleNotFoundError as error:
        print(
            f"Error: {error.name} is missing. Source the robot's ROS 2 workspace, and run this again.", file=sys.stderr
        )
        return 2
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    return 0


def _run(profile: Profile) -> None:
    import rclpy
    from rclpy.executors import SingleThreadedExecutor
    from rclpy.signals import SignalHandlerOptions
    from std_srvs.srv import Trigger

    # rclpy's own handlers would shut the node down before it could hold the arm.
    rclpy.init(domain_id=profile.domain, signal_handler_options=SignalHandlerOptions.NO)
    ended: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: ended.append(number))
    node = rclpy.create_node("guard", namespace=profile.namespace)
    for state in ("open", "close") if profile.gripper else ():
        _gripper_message(profile, state)
    grip = _gripper_action(node, profile, lambda why: guard.stop(why))
    guard: Guard = Guard(_Rclpy(node), profile, node.get_logger().info, grip)

    def answer(response: Any, refusal: str | None) -> Any:
        response.success, response.message = refusal is None, refusal or ""
        return response

    def stop(request: Any, response: Any) -> Any:
        guard.stop("the stop service was called")
        return answer(response, None)

    node.create_service(Trigger, profile.topic("arm"), lambda request, response: answer(response, guard.arm()))
    node.create_service(Trigger, profile.topic("stop"), stop)
    node.create_timer(TICK, guard.tick)
    node.create_timer(2 * TICK, lambda: read_terminal(guard))
    node.get_logger().info(f"Stopped. {TERMINAL} So do the services {profile.topic('arm')} and .../stop.")
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    try:
        while not ended:
            executor.spin_once(timeout_sec=TICK)
    finally:
        guard.stop("the guard was shut down")
        for _ in range(8):  # so that the hold leaves before the process does
            guard.tick()
            time.sleep(TICK)
        rclpy.shutdown()


def read_terminal(guard: Guard) -> None:
    """A pipe is not a person. Enter alone never arms, since whoever hits it may not have seen that the arm stopped."""
    if not has_keyboard() or not select.select([0], [], [], 0)[0]:
        return
    if os.read(0, 1024).strip().lower() == b"arm":
        guard.arm()
    else:
        guard.stop("Enter was pressed")


class _Rclpy:
    def __init__(self, node: Any) -> None:
        self._node, self.count_publishers = node, node.count_publishers

    def subscribe(self, topic: str, kind: str, callback: Callable[[Any], None], *, reliable: bool, depth: int) -> None:
        self._node.create_subscription(_type(kind), topic, callback, _qos(reliable, depth))

    def publisher(self, topic: str, kind: str, *, reliable: bool = True, depth: int = 1) -> Publish:
        publisher, make = self._node.create_publisher(_type(kind), topic, _qos(reliable, depth)), _type(kind)
        return lambda fields: publisher.publish(_filled(make(), fields))


def _gripper_action(node: Any, profile: Profile, fail: Callable[[str], None]) -> Publish | None:
    if not profile.gripper or not (name := profile.gripper["action"]):
        return None
    from rclpy.action import ActionClient

    action = _type(profile.gripper["type"])
    client = ActionClient(node, action, name)

    def answered(future: Any) -> None:
        if not future.result().accepted:
            fail(f"{name} refused a goal")

    def send(fields: dict[str, Any]) -> None:
        if client.server_is_ready():
            client.send_goal_async(_filled(action.Goal(), fields)).add_done_callback(answered)
        else:
            fail(f"{name} has no action server")

    return send


def _gripper_message(profile: Profile, state: str) -> None:
    """Build it once, so that a wrong field is found now and not at the first grasp."""
    assert profile.gripper
    try:
        kind = _type(profile.gripper["type"])
        _filled(getattr(kind, "Goal", kind)(), profile.gripper[state])
    except (AttributeError, AssertionError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"gripper.{state} does not fit {profile.gripper['type']}: {error}. Mend the profile.") from None


def _qos(reliable: bool, depth: int) -> Any:
    from rclpy.qos import QoSProfile, ReliabilityPolicy

    return QoSProfile(
        depth=depth, reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT
    )


def _type(name: str) -> Any:
    module, _, kind = name.replace("/", ".").rpartition(".")
    return getattr(importlib.import_module(module), kind)


def _filled(message: Any, fields: dict[str, Any]) -> Any:
    for name, value in fields.items():
        declared = message.get_fields_and_field_types()[name]
        kind = declared.removeprefix("sequence<").removesuffix(">")
        if isinstance(value, dict):
            value = _filled(getattr(message, name), value)
        elif "/" in kind:
            value = [_filled(_type(kind.replace("/", "/msg/"))(), item) for item in value]
        elif kind in ("double", "float"):  # YAML's 0 is an int, which rclpy refuses
            value = list(map(float, value)) if isinstance(value, list) else float(value)
        setattr(message, name, value)
    return message
