"""The one YAML file that describes an arm. docs/profiles.md explains every key."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from vla_rl._support.errors import UserError, check_choice, check_count, check_number
from vla_rl.real._limits import Limits

FORMAT = 1
COMMAND_TYPES = {
    "pose": "geometry_msgs/msg/PoseStamped",
    "twist": "geometry_msgs/msg/TwistStamped",
    "trajectory": "trajectory_msgs/msg/JointTrajectory",
}
BUTTONS = ("arm", "stop", "start", "success", "failure", "guide", "open", "close")
_SPACES = ("end_effector_delta", "joint_delta", "joint_position")
_MAX_BYTES = 100_000
_DEFAULTS: dict[str, Any] = {
    "format": FORMAT,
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
    "command": {"type": None, "topic": None},
    "gripper": {"topic": None, "action": None, "type": None, "open": None, "close": None},
    "actions": {"space": None, "rate_hz": None, "scale": None, "gripper_closed": 1.0, "gripper_open": -1.0},
    "limits": dict.fromkeys(("workspace", "joints", "step", "speed", "turn", "turn_speed")),
    "timeouts": {"watchdog": 0.25, "data": 0.5, "policy": 1.0},
    "home": None,
    "joy": {"topic": None, "axes": None, "gains": None, "buttons": None},
}


@dataclass(frozen=True)
class Profile:
    """A profile that has passed every check. Its sections keep the file's keys."""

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
    command: dict[str, str]
    gripper: dict[str, Any] | None
    actions: dict[str, Any]
    limits: Limits
    timeouts: dict[str, float]
    home: np.ndarray | None
    joy: dict[str, Any] | None
    values: dict[str, Any]  # as written, with all that it extends

    @property
    def digest(self) -> str:
        """Of all that the guard acts on, so that a guard with older limits is noticed."""
        own = {key: value for key, value in self.values.items() if key not in ("network", "cameras", "image_size")}
        return hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:12]

    def topic(self, name: str) -> str:
        return f"{self.namespace}/{name}"


def load_profile(source: str) -> Profile:
    """From a file, or the name of a built-in profile."""
    try:
        return make_profile(_read(source, Path(), ()))
    except UserError as error:
        raise UserError(f"In the profile {source}: {error}") from None


def make_profile(given: dict[str, Any]) -> Profile:
    values = _merged(_DEFAULTS, given)
    if values["format"] != FORMAT:
        raise UserError(f"format={values['format']} is from another release. Upgrade vla-rl.")
    check_count("domain", values["domain"], 0, 232)
    check_count("image_size", values["image_size"], 16, 1024)
    _text("network", values["network"], r"[\w.:-]+", "loopback, or a network interface such as eth0")
    check_choice("command.type", values["command"]["type"], COMMAND_TYPES)
    check_choice("actions.space", values["actions"]["space"], _SPACES)
    cartesian = values["actions"]["space"] == "end_effector_delta"
    if cartesian == (values["command"]["type"] == "trajectory"):
        raise UserError("End-effector actions need command.type pose or twist, and joint actions need trajectory.")
    _names("joints", values["joints"], 1)
    _names("fingers", values["fingers"], 0)
    if not isinstance(values["cameras"], dict) or not values["cameras"]:
        raise UserError("cameras must give a topic for each of the policy's cameras, as in {wrist: /wrist/image_raw}.")
    _names("cameras", list(values["cameras"]), 1)
    topics = {key: values[key] for key in ("namespace", "joint_states", *["pose"] * cartesian)}
    topics |= {f"cameras.{name}": topic for name, topic in values["cameras"].items()}
    for key, topic in (topics | {"command.topic": values["command"]["topic"]}).items():
        _topic(key, topic)
    if cartesian:
        _text("frame", values["frame"], r"\S+", "the name of the frame that poses are given in")
    for key, seconds in values["timeouts"].items():
        check_number(f"timeouts.{key}", seconds, 0.1, 10 if key == "policy" else 1)
    limits = _limits(values["limits"], values["joints"], cartesian)
    size = len(limits.step)
    made: dict[str, Any] = {
        "pose": values["pose"] if cartesian else None,
        "limits": limits,
        "actions": _actions(values["actions"], size, values["timeouts"]["watchdog"]),
        "gripper": _gripper(values["gripper"]),
        "home": _home(values["home"], limits),
        "joy": _joy(values["joy"], size),
    }
    return Profile(**{key: value for key, value in values.items() if key != "format"} | made, values=values)


def _read(source: str, folder: Path, seen: tuple[str, ...]) -> dict[str, Any]:
    built_in = {entry.name[:-5]: entry for entry in files("vla_rl.configs").joinpath("robot").iterdir()}
    path = folder / Path(source).expanduser()
    is_own = path.is_file() and str(path.resolve()) not in seen
    if not is_own and source.lower() not in built_in:
        raise UserError(f"{path} is no file, or extends itself. Give a file, or one of: {', '.join(sorted(built_in))}.")
    if is_own and path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is over {_MAX_BYTES // 1000} kB, so it is no profile.")
    try:
        text = (path if is_own else built_in[source.lower()]).read_bytes()
        values = yaml.load(text.replace("\N{NO-BREAK SPACE}".encode(), b" "), _Loader)  # as pasted from a web page
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"It is not valid YAML: {' '.join(str(error).split())[:300]}") from None
    if not isinstance(values, dict):
        raise UserError("It must hold keys, as docs/profiles.md shows.")
    base = values.pop("extends", None)
    parent = _read(str(base), path.parent, (*seen, str(path.resolve()))) if base else _DEFAULTS
    return _merged(parent, values)


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which would silently replace a limit, and reads 1e-2 as the number that it is."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict:
        keys = [str(key.value) for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise UserError(f"{repeated[0]} is given twice. Keep one.")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _merged(base: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A section's keys are replaced one by one, and null puts a whole section back to its defaults."""
    merged = dict(base)
    for key, value in given.items():
        check_choice("key", key, [*_DEFAULTS, "extends"])
        if isinstance(section := _DEFAULTS[key], dict):
            if not isinstance(value, dict | None):
                raise UserError(f"{key} must hold the keys {', '.join(section)}.")
            for name in value or ():
                check_choice("key", f"{key}.{name}", [f"{key}.{known}" for known in section])
            value = section if value is None else base[key] | value
        merged[key] = value
    return merged


def _limits(given: dict[str, Any], joints: list[str], cartesian: bool) -> Limits:
    ranges, *rates = needed = ("workspace", "step", "speed", "turn", "turn_speed") if cartesian else _JOINT_LIMITS
    if missing := [f"limits.{key}" for key in needed if given[key] is None]:
        raise UserError(f"No arm moves without limits. Measure and set {', '.join(missing)}.")
    if unused := [key for key, value in given.items() if value is not None and key not in needed]:
        raise UserError(f"limits.{unused[0]} would not be enforced for these actions. Set it to null.")
    names = list("xyz") if cartesian else joints
    if not isinstance(given[ranges], dict) or set(given[ranges]) != set(names):
        raise UserError(f"limits.{ranges} must give [lowest, highest] for each of {', '.join(names)}.")
    low, high = np.array([_numbers(f"limits.{ranges}.{name}", given[ranges][name], 2, 13) for name in names]).T
    if (low >= high).any():
        raise UserError(f"limits.{ranges}.{names[int((low >= high).argmax())]} must give the lowest value first.")
    for key in rates:  # the caps catch millimetres and degrees
        check_number(f"limits.{key}, in metres or radians,", given[key], 1e-4, _CAPS[key][not cartesian])
    step, speed = (
        np.repeat([given[key], given[turn]], 3) if cartesian else np.full(len(joints), given[key])
        for key, turn in (("step", "turn"), ("speed", "turn_speed"))
    )
    return Limits(cartesian, low, high, step.astype(float), speed.astype(float))


_JOINT_LIMITS = ("joints", "step", "speed")
_CAPS = {"step": (0.2, 0.5), "speed": (2, 4), "turn": (1,), "turn_speed": (8,)}  # for a pose, and for a joint


def _actions(given: dict[str, Any], size: int, watchdog: float) -> dict[str, Any]:
    check_number("actions.rate_hz", given["rate_hz"], 1, 100)
    if watchdog * given["rate_hz"] < 2:
        raise UserError("The watchdog would stop the arm between two commands. Raise timeouts.watchdog or the rate.")
    for key in ("gripper_closed", "gripper_open"):
        check_number(f"actions.{key}", given[key], -1e3, 1e3)
    if given["gripper_closed"] == given["gripper_open"]:
        raise UserError("actions.gripper_closed and gripper_open must differ.")
    scale = _numbers("actions.scale", given["scale"], size, 10)
    if (scale <= 0).any():
        raise UserError("actions.scale must be above 0: the metres or radians of a command of 1.")
    return given | {"scale": scale}


def _gripper(given: dict[str, Any]) -> dict[str, Any] | None:
    if not any(given.values()):
        return None
    if bool(given["topic"]) == bool(given["action"]):
        raise UserError("Give one of gripper.topic and gripper.action, and set the other to null.")
    key, kind = ("topic", "msg") if given["topic"] else ("action", "action")
    _topic(f"gripper.{key}", given[key])
    _text("gripper.type", given["type"], rf"\w+/{kind}/\w+", f"a type, as in package/{kind}/Name")
    if not all(isinstance(given[state], dict) for state in ("open", "close")):
        raise UserError("gripper.open and gripper.close must each give a message's fields, as in {data: [0.04]}.")
    return given


def _home(given: Any, limits: Limits) -> np.ndarray | None:
    if given is None:
        return None
    home = _numbers("home", given, len(limits.step) + limits.cartesian, 13)
    if (home[: len(limits.low)] < limits.low).any() or (home[: len(limits.low)] > limits.high).any():
        raise UserError("home lies outside the limits. Move one of them.")
    if limits.cartesian:
        if abs((length := np.linalg.norm(home[3:])) - 1) > 0.01:
            raise UserError("home must end with a unit quaternion: x, y, z, w.")
        home[3:] /= length
    return home


def _joy(given: dict[str, Any], size: int) -> dict[str, Any] | None:
    if given["topic"] is None:
        return None
    _topic("joy.topic", given["topic"])
    buttons = given["buttons"]
    if not isinstance(buttons, dict) or not buttons:
        raise UserError(f"joy.buttons must give a button's number for any of {', '.join(BUTTONS)}.")
    for name, number in buttons.items():
        check_choice("button", name, BUTTONS)
        check_count(f"joy.buttons.{name}", number, 0, 255)
    if len(set(buttons.values())) < len(buttons):
        raise UserError("joy.buttons gives one button two jobs. Give each its own.")
    axes = _numbers("joy.axes", given["axes"] or list(range(size)), size, 255).astype(int)
    return given | {"axes": axes, "gains": _numbers("joy.gains", given["gains"] or [1] * size, size, 1)}


def _numbers(key: str, value: Any, count: int, most: float) -> np.ndarray:
    if isinstance(value, list) and len(value) == count:
        with suppress(UserError):
            for number in value:
                check_number(key, number, -most, most)
            return np.array(value, float)
    raise UserError(f"{key} must be a list of {count} numbers from {-most} to {most}, not {value!r}.")


def _names(key: str, value: Sequence, fewest: int) -> None:
    if not isinstance(value, list) or len(value) < fewest or not all(isinstance(name, str) for name in value):
        raise UserError(f"{key} must be a list of names, not {value!r}.")
    if len(set(value)) < len(value) or "state" in value:
        raise UserError(f"{key} must hold each name once, and not the name state.")


def _topic(key: str, value: Any) -> None:
    _text(key, value, r"(/[A-Za-z_][A-Za-z0-9_]*)+", "a full ROS name, such as /joint_states")


def _text(key: str, value: Any, pattern: str, wanted: str) -> None:
    if not isinstance(value, str) or not re.fullmatch(pattern, value):
        raise UserError(f"{key} must be {wanted}, not {value!r}.")
