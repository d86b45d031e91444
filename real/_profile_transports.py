"""What each transport asks of a profile. An arm with no ROS gets topics of our own, which stay within the process."""

from typing import Any

from vla_rl._support.errors import UserError, check_choice

TRANSPORTS = ("ros2", "ros1", "lerobot", "own")
_MAX_RATE_HZ = 40  # at which a `Robot` is read
_ROS_KEYS = ("domain", "network", "namespace", "joint_states", "pose", "command", "joy", "interlocks", "use_sim_time")
_MESSAGE_KEYS = ("topic", "action", "service", "type", "open", "close")


def with_topics(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return a profile's values with a topic for everything, or refuse keys that its transport has no use for."""
    transport = values["transport"]
    check_choice("transport", transport, TRANSPORTS)
    gripper = values["gripper"]
    unused = {
        "lerobot": transport != "lerobot" and any(values["lerobot"].values()),
        "gripper.switch": transport != "own" and gripper["switch"],
    }
    if transport == "ros1":
        unused |= {key: values[key] != defaults[key] for key in ("domain", "network")}
        unused |= {f"gripper.{key}": gripper[key] for key in ("action", "service")}
        unused["command.tool_parameters"] = values["command"]["tool_parameters"]
    elif transport != "ros2":
        unused |= {key: values[key] != defaults[key] for key in _ROS_KEYS}
        unused |= {f"gripper.{key}": gripper[key] is not None for key in _MESSAGE_KEYS}
    for key, is_given in unused.items():
        if is_given:
            raise UserError(f"{key} does not apply to transport: {transport}. Leave it out.")
    if transport == "ros1" and values["command"]["type"] == "twist":
        raise UserError("With ROS 1 the guard ends with the deployment, and a twist would go on. Command poses.")
    if transport == "lerobot":
        _check_lerobot(values)
    return values if transport in ("ros1", "ros2") else values | _own_topics(values)


def _check_lerobot(values: dict[str, Any]) -> None:
    for role, config in values["lerobot"].items():
        if (config is not None or role == "robot") and not (isinstance(config, dict) and "type" in config):
            raise UserError(f"lerobot.{role} must hold lerobot's own keys, as in {{type: ..., port: ..., id: ...}}.")
    if values["actions"]["space"] == "end_effector_delta":
        raise UserError("lerobot's robots are moved by their joints. Set actions.space to joint_position.")


def _own_topics(values: dict[str, Any]) -> dict[str, Any]:
    cameras = values["cameras"]
    if not (isinstance(cameras, list) and cameras and all(str(name).isidentifier() for name in cameras)):
        raise UserError("cameras must list the robot's cameras by name, as in [front, wrist].")
    rate = values["actions"]["rate_hz"]
    if isinstance(rate, int | float) and rate > _MAX_RATE_HZ:
        raise UserError(f"A robot is read {_MAX_RATE_HZ} times a second. Lower actions.rate_hz to that.")
    cartesian = values["actions"]["space"] == "end_effector_delta"
    pose = "/robot/pose" if cartesian else None
    command = {"type": "pose" if cartesian else "trajectory", "topic": "/robot/target", "feedback": pose}
    topics = {
        "joint_states": "/robot/joints",
        "pose": pose,
        "frame": values["frame"] or "base",
        "cameras": {name: f"/robot/cameras/{name}/image" for name in cameras},
        "command": values["command"] | command,
    }
    if values["gripper"]["switch"]:
        switch = {"topic": "/robot/gripper", "type": "std_msgs/msg/Bool"}
        topics["gripper"] = values["gripper"] | switch | {"open": {"data": False}, "close": {"data": True}}
    return topics
