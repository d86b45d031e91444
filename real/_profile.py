"""An arm's description, once it has passed every check. docs/profiles.md explains each key."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_rl.real._limits import Limits

COMMAND_TYPES = {
    "pose": "geometry_msgs/msg/PoseStamped",
    "twist": "geometry_msgs/msg/TwistStamped",
    "trajectory": "trajectory_msgs/msg/JointTrajectory",
}
BUTTONS = ("arm", "stop", "start", "success", "failure", "guide", "open", "close")
_UNKNOWN_TO_GUARD = ("network", "cameras", "image_size", "lerobot")


@dataclass(frozen=True)
class CommandSection:
    """How the driver is commanded."""

    type: str  # a key of COMMAND_TYPES
    topic: str
    feedback: str | None  # a topic on which the controller gives the pose of the tool that it moves
    tool_parameters: dict[str, str]  # for some ROS 2 nodes, the parameter that names their tool


@dataclass(frozen=True)
class GripperSection:
    """A gripper that is either open or closed. It has one of a topic, an action and services."""

    topic: str | None
    action: str | None
    service: dict[str, str] | None  # one to `open` and one to `close`, which may be the same
    type: str
    open: dict[str, Any]  # the fields of a message, goal or request
    close: dict[str, Any]

    def fields(self, closed: bool) -> dict[str, Any]:
        """Return what closes it, or what opens it."""
        return self.close if closed else self.open


@dataclass(frozen=True)
class ActionsSection:
    """What a policy's actions mean."""

    space: str
    rate_hz: float
    scale: np.ndarray  # metres or radians for a command of 1
    origin: str  # what a delta starts from: the last target, or the measured position
    gripper_closed: float
    gripper_open: float
    scales_state: bool  # whether the state's joints are in the actions' units, and not in radians


@dataclass(frozen=True)
class TimeoutsSection:
    """The seconds after which the arm is stopped."""

    watchdog: float  # with no command
    data: float  # with no new state or frame
    policy: float  # with no chunk
    stall: float  # with no motion toward a target that is a step ahead


@dataclass(frozen=True)
class InterlockSection:
    """A value from the arm's own driver, which must be one of `allowed`. It comes on a topic or from a service."""

    name: str
    type: str
    field: str  # a dotted path
    allowed: list[bool | int | str]
    topic: str | None = None
    service: str | None = None
    latched: bool = False  # the topic is published only when it changes


@dataclass(frozen=True)
class JoySection:
    """The operator's joystick."""

    topic: str
    axes: np.ndarray  # the Joy axis for each number of an offset, or -1
    gains: np.ndarray
    buttons: dict[str, int]  # from names in BUTTONS to their numbers

    def pressed(self, message: Any) -> set[str]:
        """Return the names of the buttons that are down in a Joy message."""
        down = np.flatnonzero(message.buttons).tolist()
        return {name for name, number in self.buttons.items() if number in down}


@dataclass(frozen=True)
class Profile:
    """An arm's topics, conventions and limits. Its fields are the file's keys."""

    transport: str
    lerobot: dict[str, Any]  # its configs of the `robot` and the `leader`
    domain: int
    network: str
    namespace: str
    frame: str | None
    joint_states: str
    joints: list[str]
    fingers: list[str]
    pose: str | None
    cameras: dict[str, str]
    image_size: int
    command: CommandSection
    gripper: GripperSection | None
    grasps: np.ndarray  # bool, for each number of an offset: a joint of `gripper.joints`, which an object may block
    actions: ActionsSection
    limits: Limits
    timeouts: TimeoutsSection
    home: np.ndarray | None
    joy: JoySection | None
    interlocks: list[InterlockSection]
    first_motion: bool
    use_sim_time: bool
    values: dict[str, Any]  # as written, with all that it extends

    @property
    def digest(self) -> str:
        """A hash of all that the guard acts on, so that a guard with older limits is noticed."""
        guarded = {key: value for key, value in self.values.items() if key not in _UNKNOWN_TO_GUARD}
        return hashlib.sha256(json.dumps(guarded, sort_keys=True).encode()).hexdigest()[:12]

    @property
    def keeps_target(self) -> bool:
        """Whether deltas add to the last target. If not, they start from the measured position."""
        return self.actions.origin == "target"

    @property
    def guided_step(self) -> np.ndarray:
        """How far an operator's full input moves the target in one step."""
        return self.limits.step if self.actions.space == "joint_position" else self.actions.scale

    def topic(self, name: str) -> str:
        """Return the full name of one of the guard's topics or services."""
        return f"{self.namespace}/{name}"
