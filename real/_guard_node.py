"""The guard as a program for the robot's computer. `vla-rl guard` packs it with a profile."""

import functools
import os
import select
import signal
import sys
import time
from typing import Any

from vla_rl._support.errors import UserError
from vla_rl.real._driver import TICK
from vla_rl.real._guard import Guard
from vla_rl.real._operator import has_keyboard
from vla_rl.real._profile import GripperSection, Profile
from vla_rl.real._profile_checks import make_profile
from vla_rl.real._rclpy import GripperAction, GripperService, RclpyNode, filled, ros_type

TERMINAL_HELP = "Type arm and Enter to arm; Enter alone stops."
_LAST_TICKS = 8  # so that the hold leaves before the process does


def main(values: dict[str, Any]) -> int:
    """Run the guard for a profile's values until a signal ends it, and return the exit status."""
    try:
        _run(make_profile(values))
    except ModuleNotFoundError as error:
        cause = f"{error.name} is missing. Source the robot's ROS 2 workspace, and run this again."
    except UserError as error:
        cause = str(error)
    else:
        return 0
    print(f"Error: {cause}", file=sys.stderr)
    return 2


def read_terminal(guard: Guard) -> None:
    """Arm or stop the guard, if a line has been typed.

    A pipe is not a person. Enter alone never arms, since whoever hits it may not have seen that the arm stopped.
    """
    if not has_keyboard():
        return
    readable, _, _ = select.select([0], [], [], 0)
    if not readable:
        return
    if os.read(0, 1024).strip().lower() == b"arm":
        guard.arm()
    else:
        guard.stop("Enter was pressed")


def _run(profile: Profile) -> None:
    import rclpy
    from rclpy.executors import SingleThreadedExecutor
    from rclpy.signals import SignalHandlerOptions

    # rclpy's own handlers would shut the node down before it could hold the arm.
    rclpy.init(domain_id=profile.domain, signal_handler_options=SignalHandlerOptions.NO)
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: signals.append(number))
    node = rclpy.create_node("guard", namespace=profile.namespace)
    guard = _start_guard(node, profile)
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    try:
        while not signals:
            executor.spin_once(timeout_sec=TICK)
    finally:
        guard.stop("the guard was shut down")
        for _ in range(_LAST_TICKS):
            guard.tick()
            time.sleep(TICK)
        rclpy.shutdown()


def _start_guard(node: Any, profile: Profile) -> Guard:
    ros = RclpyNode(node)
    log = node.get_logger().info
    gripper = profile.gripper
    if gripper:
        _check_gripper(gripper)
    gripping: dict[str, Any] = {}
    if gripper and gripper.action:
        action = GripperAction(node, gripper, lambda cause: guard.stop(cause))
        gripping = {"grip": action.send, "grip_is_busy": action.is_busy}
    elif gripper and gripper.service:
        service = GripperService(node, gripper, lambda cause: guard.stop(cause))
        gripping = {"grip": service.send, "grip_is_busy": service.is_busy, "interlocks": [service]}
    pose_is_controllers = functools.partial(ros.is_one_node, profile.command.topic, profile.pose or "")
    guard: Guard = Guard(ros, profile, log, pose_is_controllers=pose_is_controllers, **gripping)
    ros.offer_trigger(profile.topic("arm"), guard.arm)
    ros.offer_trigger(profile.topic("stop"), lambda: guard.stop("the stop service was called"))
    node.create_timer(TICK, guard.tick)
    node.create_timer(2 * TICK, lambda: read_terminal(guard))
    log(f"Stopped. {TERMINAL_HELP} So do the services {profile.topic('arm')} and .../stop.")
    return guard


def _check_gripper(gripper: GripperSection) -> None:
    """Build both messages once, so that a wrong field is found now and not at the first grasp."""
    for key, fields in (("open", gripper.open), ("close", gripper.close)):
        try:
            kind = ros_type(gripper.type)
            kind = kind.Goal if gripper.action else kind
            filled(kind.Request() if gripper.service else kind(), fields)
        except (AttributeError, AssertionError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"gripper.{key} does not fit {gripper.type}: {error}. Mend the profile.") from None
