"""ROS 1's topics on the bus, through rospy. The guard's own topics stay within this process."""

import functools
import io
import threading
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.real._bus import Bus
from vla_rl.real._node import Endpoint, Publish
from vla_rl.real._profile import GripperSection, Profile

try:
    import genpy
    import rosgraph
    import rospy
    from genpy.message import get_message_class
except ModuleNotFoundError as missing:
    raise UserError(f"{missing.name} is missing. Source ROS 1's setup.bash, and `pip install rospkg`.") from None

_GRAPH_SECONDS = 0.2  # between questions to the master
_BUFFER_BYTES = 2**24  # with less than a frame's size, rospy would queue old frames in the socket


class Ros1Bus(Bus):
    """Reaches the master that ROS_MASTER_URI names. Types are written as in ROS 2: sensor_msgs/msg/Joy."""

    def __init__(self, profile: Profile) -> None:
        super().__init__()
        self._own_prefix = f"{profile.namespace}/"
        self._handles: dict[tuple[str, bool], Any] = {}  # rospy's, by topic and whether they publish
        self._master = rosgraph.Master("/vla_rl")
        if not self._master.is_online():
            raise UserError(f"No ROS master answers at {rosgraph.get_master_uri()}. Start it, or set ROS_MASTER_URI.")
        if profile.gripper:
            _check_gripper(profile.gripper)
        _start_node()
        self._others = self._ask_master()
        self._closing = threading.Event()
        threading.Thread(target=self._watch_master, daemon=True).start()  # the guard must never wait for it

    def listen(self, topic: str, kind: str) -> None:
        """Fetch a topic from ROS, once for all nodes."""
        if not topic.startswith(self._own_prefix) and (topic, False) not in self._handles:
            options = {"queue_size": 16, "buff_size": _BUFFER_BYTES, "tcp_nodelay": True}
            deliver = functools.partial(self._deliver_from_ros, topic)
            self._handles[topic, False] = rospy.Subscriber(topic, _message_class(kind), deliver, **options)

    def publisher(self, topic: str, kind: str) -> Publish:
        """Return a function that publishes a message."""
        if topic.startswith(self._own_prefix):
            return super().publisher(topic, kind)
        message_class = _message_class(kind)
        publisher = rospy.Publisher(topic, message_class, queue_size=1, tcp_nodelay=True)
        self._handles[topic, True] = publisher
        return lambda fields: publisher.publish(_filled(message_class(), fields))

    def endpoints(self) -> list[Endpoint]:
        """Return the publishers and subscriptions on the bus, and those of ROS's other nodes."""
        return super().endpoints() + self._others

    def close(self) -> None:
        """Leave ROS's topics."""
        self._closing.set()
        for handle in self._handles.values():
            handle.unregister()

    def _deliver_from_ros(self, topic: str, message: Any) -> None:
        self.deliver(topic, _as_ros2(message))

    def _watch_master(self) -> None:
        while not self._closing.wait(_GRAPH_SECONDS):
            with suppress(OSError, rosgraph.MasterException):  # topics that are connected go on without it
                self._others = self._ask_master()

    def _ask_master(self) -> list[Endpoint]:
        publishers, subscribers, _ = self._master.getSystemState()
        kinds = {topic: kind.replace("/", "/msg/") for topic, kind in self._master.getTopicTypes()}
        return [
            Endpoint(topic, kinds.get(topic, ""), publishes)
            for publishes, topics in ((True, publishers), (False, subscribers))
            for topic, nodes in topics
            for node in nodes
            if node != rospy.get_name()
        ]


@functools.cache
def _start_node() -> None:
    """rospy allows one node in a process. Its own signal handlers would end that before the arm was held."""
    rospy.init_node("vla_rl", argv=[], anonymous=True, disable_signals=True, disable_rosout=True, disable_rostime=True)


def _check_gripper(gripper: GripperSection) -> None:
    """Build both messages once, so that a wrong field is found now and not at the first grasp."""
    message_class = _message_class(gripper.type)
    for key, fields in (("open", gripper.open), ("close", gripper.close)):
        try:
            _filled(message_class(), fields).serialize(io.BytesIO())
        except (AttributeError, TypeError, ValueError, genpy.SerializationError) as error:
            raise UserError(f"gripper.{key} does not fit {gripper.type}: {error}. Mend the profile.") from None


def _message_class(kind: str) -> Any:
    message_class = get_message_class(kind.replace("/msg/", "/"))
    if message_class is None:
        raise UserError(f"ROS 1 has no type {kind} here. Source the workspace that has it, or mend the profile.")
    return message_class


def _as_ros2(value: Any) -> Any:
    """Return a message whose times and bytes read as ROS 2's do."""
    if isinstance(value, genpy.TVal):
        return SimpleNamespace(sec=value.secs, nanosec=value.nsecs)
    if isinstance(value, genpy.Message):
        return SimpleNamespace(**dict(zip(value.__slots__, map(_as_ros2, value.__getstate__()), strict=True)))
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    return [_as_ros2(item) for item in value] if isinstance(value, list) else value


def _filled(message: Any, fields: dict[str, Any]) -> Any:
    """Return `message`, with these fields set. They are named as in ROS 2."""
    if isinstance(message, genpy.TVal):
        return type(message)(fields["sec"], fields["nanosec"])
    kinds = dict(zip(message.__slots__, message._slot_types, strict=True))
    for name, value in fields.items():
        if isinstance(value, dict):
            value = _filled(getattr(message, name), value)
        elif isinstance(value, list) and "/" in kinds.get(name, ""):
            item_class = _message_class(kinds[name].removesuffix("[]"))
            value = [_filled(item_class(), item) for item in value]
        setattr(message, name, value)
    return message
