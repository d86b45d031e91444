"""Real arms. docs/arm.md is the manual, and the interface is the command line and the profile.

    policy -> ArmEnv -> Pilot -> Link ~~ topics ~~> Guard -> Driver -> the arm's own driver

With ROS 2 the topics cross the network. With any other transport they are a `Bus` in this process, a `Station` runs the
guard, and ROS 1 or a `Robot` is at the end.

The modules that `_guard_app` lists also run on the robot's computer: on Python 3.10, with only NumPy and rclpy.
Nothing here needs the ros extra until a node is opened.
"""

from vla_rl.real._actions import Actions as Actions
from vla_rl.real._console import CONSOLE_HELP as CONSOLE_HELP
from vla_rl.real._env import ArmEnv as ArmEnv
from vla_rl.real._episode import ArmEpisode as ArmEpisode
from vla_rl.real._episode import ArmObservation as ArmObservation
from vla_rl.real._episode import ArmStep as ArmStep
from vla_rl.real._guard_app import write_guard as write_guard
from vla_rl.real._images import IMAGE_TYPES as IMAGE_TYPES
from vla_rl.real._images import whole_frame as whole_frame
from vla_rl.real._link import require_ros_extra as require_ros_extra
from vla_rl.real._operator import KEYBOARD_HELP as KEYBOARD_HELP
from vla_rl.real._operator import has_keyboard as has_keyboard
from vla_rl.real._pilot import ArmClosed as ArmClosed
from vla_rl.real._profile import Profile as Profile
from vla_rl.real._profile_file import load_profile as load_profile
from vla_rl.real._recorded import MessageLog as MessageLog
from vla_rl.real._recorded import RecordedSteps as RecordedSteps
from vla_rl.real._simulated import check_simulated_profile as check_simulated_profile
from vla_rl.real._simulated import run_simulated_arm as run_simulated_arm
from vla_rl.real._transport import check_transport as check_transport

__all__: list[str] = []
