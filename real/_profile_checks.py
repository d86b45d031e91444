"""From a profile's plain values to a `Profile`: the defaults, and the check of every key."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError, check_choice, check_count, check_flag, check_number
from vla_rl.real import _rotations
from vla_rl.real._limits import Limits
from vla_rl.real._profile import (
    BUTTONS,
    COMMAND_TYPES,
    ActionsSection,
    CommandSection,
    GripperSection,
    InterlockSection,
    JoySection,
    Profile,
    TimeoutsSection,
)
from vla_rl.real._profile_transports import with_topics

FORMAT = 1
DEFAULTS: dict[str, Any] = {
    "format": FORMAT,
    "transport": "ros2",
    "lerobot": {"robot": None, "leader": None},
    "domain": 0,
    "network": "loopback",
    "namespace": "/vla_rl",
    "frame": None,
    "joint_states": "/joint_states",
    "joints": None,
    "fingers": [],
    "pose": None,
    "cameras": None,
    "image_size": 224,
    "command": {"type": None, "topic": None, "feedback": None, "tool_parameters": None},
    "gripper": dict.fromkeys(("topic", "action", "service", "type", "open", "close", "switch", "joints")),
    "actions": {
        "space": None,
        "rate_hz": None,
        "scale": None,
        "origin": None,
        "gripper_closed": 1.0,
        "gripper_open": -1.0,
        "scales_state": False,
    },
    "limits": dict.fromkeys(("workspace", "joints", "step", "speed", "turn", "turn_speed", "rotation")),
    "timeouts": {"watchdog": 0.25, "data": 0.5, "policy": 1.0, "stall": 0.5},
    "home": None,
    "joy": {"topic": None, "axes": None, "gains": None, "buttons": None},
    "interlocks": None,
    "first_motion": True,
    "use_sim_time": False,
}
_SPACES = ("end_effector_delta", "joint_delta", "joint_position")
# The highest values that a profile may give. They catch millimetres and degrees.
_POSE_CAPS = {"step": 0.2, "speed": 2, "turn": 1, "turn_speed": 8}
_JOINT_CAPS = {"step": 0.5, "speed": 4}
_POSITION_CAP = 13
_TIMEOUT_CAPS = {"watchdog": 1, "data": 1, "policy": 10, "stall": 60}
_ROTATION = 1.57  # the default range: a quarter of a turn each way
_INTERLOCK_KEYS = ("topic", "service", "type", "field", "allowed", "latched")


def make_profile(given: dict[str, Any]) -> Profile:
    """Return the profile that these values describe, or raise a `UserError` that names the key at fault."""
    written = merged(DEFAULTS, given)
    values = with_topics(written, DEFAULTS)
    if values["format"] != FORMAT:
        raise UserError(f"format={values['format']} is from another release. Upgrade vla-rl.")
    check_count("domain", values["domain"], 0, 232)
    check_count("image_size", values["image_size"], 16, 1024)
    _check_text("network", values["network"], r"[\w.:-]+", "loopback, or a network interface such as eth0")
    check_flag("first_motion", values["first_motion"])
    check_flag("use_sim_time", values["use_sim_time"])
    check_choice("actions.space", values["actions"]["space"], _SPACES)
    cartesian = values["actions"]["space"] == "end_effector_delta"
    command = _command(values["command"], cartesian)
    _check_streams(values, cartesian)
    timeouts = _timeouts(values["timeouts"])
    limits = _limits(values["limits"], values["joints"], cartesian)
    return Profile(
        transport=values["transport"],
        lerobot=values["lerobot"],
        domain=values["domain"],
        network=values["network"],
        namespace=values["namespace"],
        frame=values["frame"],
        joint_states=values["joint_states"],
        joints=values["joints"],
        fingers=values["fingers"],
        pose=values["pose"] if cartesian else None,
        cameras=values["cameras"],
        image_size=values["image_size"],
        command=command,
        actions=_actions(values["actions"], len(limits.step), command, timeouts.watchdog),
        gripper=_gripper(values["gripper"]),
        grasps=_grasps(values["gripper"]["joints"], limits),
        limits=limits,
        timeouts=timeouts,
        home=_home(values["home"], limits),
        joy=_joy(values["joy"], len(limits.step)),
        interlocks=_interlocks(values["interlocks"]),
        first_motion=values["first_motion"],
        use_sim_time=values["use_sim_time"],
        values=written,
    )


def merged(base: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with the given keys. A section's keys are replaced one by one, and null restores its defaults."""
    values = dict(base)
    for key, value in given.items():
        check_choice("key", key, [*DEFAULTS, "extends"])
        default = DEFAULTS[key]
        if not isinstance(default, dict):
            values[key] = value
        elif value is None:
            values[key] = default
        elif isinstance(value, dict):
            for name in value:
                check_choice("key", f"{key}.{name}", [f"{key}.{known}" for known in default])
            values[key] = base[key] | value
        else:
            raise UserError(f"{key} must hold the keys {', '.join(default)}.")
    return values


def _command(given: dict[str, Any], cartesian: bool) -> CommandSection:
    check_choice("command.type", given["type"], COMMAND_TYPES)
    if cartesian == (given["type"] == "trajectory"):
        raise UserError("End-effector actions need command.type pose or twist, and joint actions need trajectory.")
    _check_topic("command.topic", given["topic"])
    if given["feedback"] is not None:
        _check_topic("command.feedback", given["feedback"])
        if not cartesian:
            raise UserError("command.feedback is a pose, which joint actions do not use. Set it to null.")
    return CommandSection(**{**given, "tool_parameters": _tool_parameters(given["tool_parameters"], cartesian)})


def _tool_parameters(given: Any, cartesian: bool) -> dict[str, str]:
    key = "command.tool_parameters"
    if given is None:
        return {}
    if not cartesian:
        raise UserError(f"{key} name a tool, which joint actions do not use. Set it to null.")
    if not isinstance(given, dict) or len(given) < 2:
        raise UserError(f"{key} must give a parameter for the controller's node, and one for the pose's.")
    for node, parameter in given.items():
        _check_topic(f"Each node of {key}", node)
        _check_text(f"{key}.{node}", parameter, r"[\w.]+", "a parameter's name")
    return given


def _check_streams(values: dict[str, Any], cartesian: bool) -> None:
    _check_names("joints", values["joints"], 1)
    _check_names("fingers", values["fingers"], 0)
    if not isinstance(values["cameras"], dict) or not values["cameras"]:
        raise UserError("cameras must give a topic for each of the policy's cameras, as in {wrist: /wrist/image_raw}.")
    _check_names("cameras", list(values["cameras"]), 1)
    _check_topic("namespace", values["namespace"])
    _check_topic("joint_states", values["joint_states"])
    for name, topic in values["cameras"].items():
        _check_topic(f"cameras.{name}", topic)
    if cartesian:
        _check_topic("pose", values["pose"])
        _check_text("frame", values["frame"], r"\S+", "the name of the frame that poses are given in")


def _timeouts(given: dict[str, Any]) -> TimeoutsSection:
    for key, cap in _TIMEOUT_CAPS.items():
        check_number(f"timeouts.{key}", given[key], 0.1, cap)
    return TimeoutsSection(**given)


def _limits(given: dict[str, Any], joints: list[str], cartesian: bool) -> Limits:
    ranges_key = "workspace" if cartesian else "joints"
    caps = _POSE_CAPS if cartesian else _JOINT_CAPS
    needed = [ranges_key, *caps]
    missing = [f"limits.{key}" for key in needed if given[key] is None]
    if missing:
        raise UserError(f"No arm moves without limits. Measure and set {', '.join(missing)}.")
    enforced = [*needed, "rotation"] if cartesian else needed
    for key, value in given.items():
        if value is not None and key not in enforced:
            raise UserError(f"limits.{key} would not be enforced for these actions. Set it to null.")
    low, high = _ranges(f"limits.{ranges_key}", given[ranges_key], list("xyz") if cartesian else joints)
    for key, cap in caps.items():
        check_number(f"limits.{key}, in metres or radians,", given[key], 1e-4, cap)
    rotation = _ROTATION if given["rotation"] is None else given["rotation"]
    check_number("limits.rotation, in radians,", rotation, 0, 3.15)
    if cartesian:
        axes: tuple[str, ...] = ("x", "y", "z", "roll", "pitch", "yaw")
        step = np.repeat([given["step"], given["turn"]], 3)
        speed = np.repeat([given["speed"], given["turn_speed"]], 3)
    else:
        axes = tuple(joints)
        step = np.full(len(joints), given["step"])
        speed = np.full(len(joints), given["speed"])
    return Limits(cartesian, low, high, step.astype(float), speed.astype(float), rotation, axes)


def _ranges(key: str, given: Any, axes: list[str]) -> np.ndarray:
    """Return [2, axes]: the lowest values, and the highest."""
    if not isinstance(given, dict) or set(given) != set(axes):
        raise UserError(f"{key} must give [lowest, highest] for each of {', '.join(axes)}.")
    ranges = []
    for axis in axes:
        low, high = _numbers(f"{key}.{axis}", given[axis], 2, _POSITION_CAP)
        if low >= high:
            raise UserError(f"{key}.{axis} must give the lowest value first.")
        ranges.append([low, high])
    return np.array(ranges).T


def _actions(given: dict[str, Any], size: int, command: CommandSection, watchdog: float) -> ActionsSection:
    check_number("actions.rate_hz", given["rate_hz"], 1, 100)
    if watchdog * given["rate_hz"] < 2:
        raise UserError("The watchdog would stop the arm between two commands. Raise timeouts.watchdog or the rate.")
    for key in ("gripper_closed", "gripper_open"):
        check_number(f"actions.{key}", given[key], -1e3, 1e3)
    if given["gripper_closed"] == given["gripper_open"]:
        raise UserError("actions.gripper_closed and gripper_open must differ.")
    check_flag("actions.scales_state", given["scales_state"])
    if given["scales_state"] and given["space"] != "joint_position":
        raise UserError("actions.scales_state is for joint_position. Leave it out.")
    scale = _numbers("actions.scale", given["scale"], size, 10)
    if (scale <= 0).any():
        raise UserError("actions.scale must be above 0: the metres or radians of a command of 1.")
    return ActionsSection(**{**given, "scale": scale, "origin": _origin(given["origin"], command)})


def _origin(given: Any, command: CommandSection) -> str:
    """A twist of zero holds an arm by itself. Steering one by twists to a fixed target would make a slow one swing."""
    if given is None:
        return "measured" if command.type == "twist" else "target"
    check_choice("actions.origin", given, ("target", "measured"))
    if given == "target" and command.type == "twist":
        raise UserError("A driver that takes twists keeps no target. Leave out actions.origin.")
    return given


def _gripper(given: dict[str, Any]) -> GripperSection | None:
    given = {key: value for key, value in given.items() if key not in ("switch", "joints")}
    if not any(given.values()):
        return None
    if sum(bool(given[key]) for key in ("topic", "action", "service")) != 1:
        raise UserError("Give one of gripper.topic, gripper.action and gripper.service, and set the others to null.")
    if given["topic"]:
        _check_topic("gripper.topic", given["topic"])
        _check_type("gripper.type", given["type"], "msg")
    elif given["action"]:
        _check_topic("gripper.action", given["action"])
        _check_type("gripper.type", given["type"], "action")
    else:
        given["service"] = _gripper_services(given["service"])
        _check_type("gripper.type", given["type"], "srv")
    if not all(isinstance(given[state], dict) for state in ("open", "close")):
        raise UserError("gripper.open and gripper.close must each give a message's fields, as in {data: [0.04]}.")
    return GripperSection(**given)


def _gripper_services(given: Any) -> dict[str, str]:
    services = given if isinstance(given, dict) else {"open": given, "close": given}
    if set(services) != {"open", "close"}:
        raise UserError("gripper.service must be one name, or two, as in {open: /hand/open, close: /hand/close}.")
    for name in services.values():
        _check_topic("gripper.service", name)
    return services


def _grasps(joints: Any, limits: Limits) -> np.ndarray:
    if joints is not None:
        _check_names("gripper.joints", joints, 0)
        if limits.cartesian or not set(joints) < set(limits.axes):
            raise UserError("gripper.joints must name some of the profile's joints, and needs actions on joints.")
    return np.isin(limits.axes, joints or [])


def _home(given: Any, limits: Limits) -> np.ndarray | None:
    if given is None:
        return None
    home = _numbers("home", given, limits.position_size, _POSITION_CAP)
    if (limits.clipped(home) != home).any():
        raise UserError("home lies outside the limits. Move one of them.")
    if limits.cartesian:
        if not _rotations.is_unit(home[3:]):
            raise UserError("home must end with a unit quaternion: x, y, z, w.")
        home[3:] /= np.linalg.norm(home[3:])
    return home


def _joy(given: dict[str, Any], size: int) -> JoySection | None:
    if given["topic"] is None:
        return None
    _check_topic("joy.topic", given["topic"])
    buttons = given["buttons"]
    if not isinstance(buttons, dict) or not buttons:
        raise UserError(f"joy.buttons must give a button's number for any of {', '.join(BUTTONS)}.")
    for name, number in buttons.items():
        check_choice("button", name, BUTTONS)
        check_count(f"joy.buttons.{name}", number, 0, 255)
    if len(set(buttons.values())) < len(buttons):
        raise UserError("joy.buttons gives one button two jobs. Give each its own.")
    axes = _numbers("joy.axes", given["axes"] or list(range(size)), size, 255)
    gains = _numbers("joy.gains", given["gains"] or [1] * size, size, 1)
    return JoySection(given["topic"], axes.astype(int), gains, buttons)


def _interlocks(given: Any) -> list[InterlockSection]:
    if given is None:
        return []
    if not isinstance(given, dict):
        raise UserError("interlocks must give each interlock a name, as docs/profiles.md shows.")
    return [_interlock(name, section) for name, section in given.items()]


def _interlock(name: Any, given: Any) -> InterlockSection:
    _check_text("The name of an interlock", name, r"\w+", "a word")
    key = f"interlocks.{name}"
    if not isinstance(given, dict) or ("topic" in given) == ("service" in given):
        raise UserError(f"{key} must hold topic or service, and type, field and allowed.")
    for inner in given:
        check_choice("key", f"{key}.{inner}", [f"{key}.{known}" for known in _INTERLOCK_KEYS])
    check_flag(f"{key}.latched", given.get("latched", False))
    if "topic" in given:
        _check_topic(f"{key}.topic", given["topic"])
        _check_type(f"{key}.type", given.get("type"), "msg")
    else:
        _check_topic(f"{key}.service", given["service"])
        _check_type(f"{key}.type", given.get("type"), "srv")
        if given.get("latched"):
            raise UserError(f"{key}.latched is for a topic. Leave it out.")
    _check_text(f"{key}.field", given.get("field"), r"\w+(\.\w+)*", "a field's name, such as data")
    allowed = given.get("allowed")
    if not (isinstance(allowed, list) and allowed and all(isinstance(value, bool | int | str) for value in allowed)):
        raise UserError(f"{key}.allowed must be a list of flags, whole numbers or words, not {allowed!r}.")
    return InterlockSection(name, **given)


def _numbers(key: str, value: Any, count: int, most: float) -> np.ndarray:
    if isinstance(value, list) and len(value) == count:
        with suppress(UserError):
            for number in value:
                check_number(key, number, -most, most)
            return np.array(value, float)
    raise UserError(f"{key} must be a list of {count} numbers from {-most} to {most}, not {value!r}.")


def _check_names(key: str, value: Any, fewest: int) -> None:
    if not isinstance(value, list) or len(value) < fewest or not all(isinstance(name, str) for name in value):
        raise UserError(f"{key} must be a list of names, not {value!r}.")
    if len(set(value)) < len(value) or "state" in value:
        raise UserError(f"{key} must hold each name once, and not the name state.")


def _check_topic(key: str, value: Any) -> None:
    _check_text(key, value, r"(/[A-Za-z_][A-Za-z0-9_]*)+", "a full ROS name, such as /joint_states")


def _check_type(key: str, value: Any, folder: str) -> None:
    _check_text(key, value, rf"\w+/{folder}/\w+", f"a type, as in package/{folder}/Name")


def _check_text(key: str, value: Any, pattern: str, wanted: str) -> None:
    if not isinstance(value, str) or not re.fullmatch(pattern, value):
        raise UserError(f"{key} must be {wanted}, not {value!r}.")
