"""How a deployment reaches an arm, as its profile's `transport` says."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from vla_rl._adapters.robot import RobotAdapter
from vla_rl._support.errors import UserError
from vla_rl.protocols import Robot
from vla_rl.real._bus import Bus
from vla_rl.real._link import open_node, require_ros_extra
from vla_rl.real._node import PolledNode
from vla_rl.real._profile import Profile
from vla_rl.real._station import Station


def check_transport(profile: Profile, has_driver: bool) -> None:
    """Refuse what this profile's transport lacks, before anything slow is loaded."""
    if has_driver != (profile.transport == "own"):
        raise UserError(
            "A profile with transport: own and a Robot of your own go together. Name the class as driver._target_=."
        )
    if profile.transport == "ros2":
        require_ros_extra()


class Connection:
    """`open_node` gives nodes on the arm's topics. `station` has the guard, unless that runs beside a ROS 2 driver."""

    def __init__(self, profile: Profile, driver: Robot | None = None) -> None:
        self.open_node: Callable[[], PolledNode] = partial(open_node, profile)
        self.station: Station | None = None
        with ExitStack() as stack:
            if profile.transport != "ros2":
                bus, robot = _open_bus(profile, driver, stack)
                self.open_node = bus.open_node
                self.station = Station(profile, bus, robot)
                stack.callback(self.station.close)
            self._stack = stack.pop_all()

    def close(self) -> None:
        """Hold an arm whose guard is here, and let go of it."""
        self._stack.close()


def _open_bus(profile: Profile, driver: Robot | None, stack: ExitStack) -> tuple[Bus, RobotAdapter | None]:
    if profile.transport == "ros1":
        from vla_rl.real._ros1 import Ros1Bus

        bus = Ros1Bus(profile)
        stack.callback(bus.close)
        return bus, None
    if driver is None:
        from vla_rl.real._lerobot import LeRobotArm

        driver = LeRobotArm(profile)
    robot = RobotAdapter(driver, has_switch=profile.gripper is not None)
    stack.callback(robot.stop)
    return Bus(), robot
