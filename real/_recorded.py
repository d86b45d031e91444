"""Recorded messages as the steps that a policy would have taken on this arm.

Time is the recorder's. At each tick of the profile's rate, a step has the newest state and frames, as on a live arm.
Its action is what had been commanded by the next tick.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_rl._support.errors import Unusable
from vla_rl.real import _rotations
from vla_rl.real._actions import Actions
from vla_rl.real._node import JOINT_STATE, POSE, read_pose
from vla_rl.real._profile import COMMAND_TYPES, GripperSection, Profile

_SECOND = 10**9
_MAX_STEPS = 1_000_000
_FINGER_NOISE = 0.05  # as a share of the gripper's travel


@dataclass(frozen=True)
class RecordedSteps:
    """T steps."""

    state: np.ndarray  # [T, S]
    actions: np.ndarray  # [T, A]
    frame_times: dict[str, np.ndarray]  # [T]: when each camera's frame was recorded, in nanoseconds
    has_commands: bool  # if not, the actions are the motion that was measured


class _Stream:
    """A topic's values, or one joint's, in the order of their times."""

    def __init__(self) -> None:
        self.times: list[int] = []  # nanoseconds
        self.values: list[Any] = []

    def add(self, time: int, value: Any = None) -> None:
        """Append a value."""
        self.times.append(time)
        self.values.append(value)

    def newest(self, ticks: np.ndarray) -> np.ndarray:
        """Return the index of the newest value at each tick, or -1 if there is none yet."""
        return np.searchsorted(self.times, ticks, "right") - 1

    def at(self, ticks: np.ndarray) -> np.ndarray:
        """Return the newest value at each tick. There must be one."""
        return np.array([self.values[index] for index in self.newest(ticks)], float)


class MessageLog:
    """Collects one episode's messages. `needed` and `optional` give the type of each topic that it reads."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._joints = {name: _Stream() for name in profile.fingers + ([] if profile.pose else profile.joints)}
        self._poses = _Stream()
        self._commands = _Stream()
        self._grips = _Stream()
        self._frames: dict[str, _Stream] = defaultdict(_Stream)

        self.needed = {profile.joint_states: JOINT_STATE} if self._joints else {}
        if profile.pose:
            self.needed[profile.pose] = POSE
        self.optional = {profile.command.topic: COMMAND_TYPES[profile.command.type]}
        if profile.gripper and profile.gripper.topic:
            self.optional[profile.gripper.topic] = profile.gripper.type

    def add_frame(self, camera: str, time: int) -> None:
        """Note that a camera's frame came."""
        self._frames[camera].add(time)

    def add(self, topic: str, time: int, message: Any) -> None:
        """Take a message. They must come in the order of their times."""
        profile = self._profile
        if topic == profile.joint_states:
            for name, angle in zip(message.name, message.position, strict=False):
                if name in self._joints:
                    self._joints[name].add(time, float(angle))
        elif topic == profile.pose:
            self._poses.add(time, self._pose(topic, message))
        elif topic == profile.command.topic:
            self._commands.add(time, self._command(message))
        elif profile.gripper:
            self._grips.add(time, _asks_to_close(message, profile.gripper))

    def steps(self) -> RecordedSteps:
        """Return the steps of the stretch in which the state and all cameras were recorded."""
        profile = self._profile
        ticks = self._ticks()  # [T + 1]
        angles = {name: stream.at(ticks) for name, stream in self._joints.items()}
        positions = self._poses.at(ticks) if profile.pose else np.stack([angles[name] for name in profile.joints], 1)
        targets = self._targets(ticks, positions)
        keeps_target = profile.keeps_target and bool(self._commands.times)
        origins = targets if keeps_target else positions
        closed = self._closed(ticks, angles)

        meaning = Actions(profile)
        steps = range(len(ticks) - 1)
        state = [meaning.state(positions[t], {name: angles[name][t] for name in profile.fingers}) for t in steps]
        actions = [meaning.action(targets[t + 1], closed[t], origins[t]) for t in steps]
        frame_times = {name: np.take(stream.times, stream.newest(ticks[:-1])) for name, stream in self._frames.items()}
        return RecordedSteps(np.stack(state), np.stack(actions), frame_times, bool(self._commands.times))

    def _pose(self, topic: str, message: Any) -> np.ndarray:
        self._check_frame(topic, message)
        pose = read_pose(message)
        if not np.isfinite(pose).all() or not _rotations.is_unit(pose[3:]):
            raise Unusable(f"{topic} holds NaN, or no unit quaternion.")
        pose[3:] /= np.linalg.norm(pose[3:])
        return pose

    def _check_frame(self, topic: str, message: Any) -> None:
        frame = message.header.frame_id.lstrip("/")  # ROS 1 allows the slash
        if frame and frame != self._profile.frame:
            raise Unusable(f"{topic} is in the frame {frame!r}, but the profile's frame is {self._profile.frame!r}.")

    def _command(self, message: Any) -> np.ndarray:
        """Return a pose [7], a velocity [6], or a trajectory [points, 1 + joints] whose rows begin with seconds."""
        command = self._profile.command
        if command.type == "pose":
            return self._pose(command.topic, message)
        if command.type == "twist":
            self._check_frame(command.topic, message)
            vectors = (message.twist.linear, message.twist.angular)
            return np.array([(vector.x, vector.y, vector.z) for vector in vectors]).ravel()
        names = list(message.joint_names)
        rows = []
        for point in message.points:
            if len(point.positions) != len(names) or not set(self._profile.joints) <= set(names):
                raise Unusable(f"{command.topic} does not give a position for each of the profile's joints.")
            seconds = point.time_from_start.sec + point.time_from_start.nanosec / _SECOND
            rows.append([seconds, *(point.positions[names.index(name)] for name in self._profile.joints)])
        return np.array(rows)

    def _ticks(self) -> np.ndarray:
        profile = self._profile
        streams = {f"{profile.joint_states} ({name})": stream for name, stream in self._joints.items()}
        streams |= {topic: self._frames[camera] for camera, topic in profile.cameras.items()}
        if profile.pose:
            streams[profile.pose] = self._poses
        for name, stream in streams.items():
            if not stream.times:
                raise Unusable(f"{name} has no messages. Check the profile's names.")

        period = round(_SECOND / profile.actions.rate_hz)
        start = max(stream.times[0] for stream in streams.values())
        end = max(stream.times[-1] for stream in streams.values())
        if not 0 < (end - start) // period <= _MAX_STEPS:
            raise Unusable(
                f"Its topics run together for {(end - start) / _SECOND:.3g} s: not 1 to {_MAX_STEPS:,} steps."
            )
        ticks = np.arange(start, end + 1, period)
        for name, stream in streams.items():
            last_times = np.take(stream.times, stream.newest(ticks))
            is_stale = ticks - last_times > profile.timeouts.data * _SECOND
            if is_stale.any():
                since = (last_times[is_stale][0] - start) / _SECOND
                raise Unusable(f"{name} is silent from {since:.1f} s on, for longer than the profile's timeouts.data.")
        return ticks

    def _targets(self, ticks: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return where the arm had been sent by each tick. With no commands at all, that is where it was."""
        commands = self._commands
        if not commands.times:
            return positions
        if self._profile.command.type == "twist":
            moves = zip(positions[:-1], self._twist_offsets(ticks), strict=True)
            return np.stack([positions[0], *(self._profile.limits.moved(start, offset) for start, offset in moves)])
        targets = positions.copy()
        # A command that comes just at a tick answers that tick's frames, so it belongs to the step that begins there.
        for t, index in enumerate(commands.newest(ticks - 1)):
            if index < 0 or not len(commands.values[index]):  # an empty trajectory holds the arm
                continue
            command = commands.values[index]
            if self._profile.command.type == "pose":
                targets[t] = command
            else:
                seconds = (ticks[t] - commands.times[index]) / _SECOND
                targets[t] = [np.interp(seconds, command[:, 0], joint) for joint in command[:, 1:].T]
        return targets

    def _twist_offsets(self, ticks: np.ndarray) -> np.ndarray:
        """Return [T, 6]: the velocity summed over each step. A twist lasts until the next, or the watchdog's time."""
        commands = self._commands
        velocities = np.array(commands.values)
        lasting = np.minimum(np.append(np.diff(commands.times) / _SECOND, np.inf), self._profile.timeouts.watchdog)
        before = np.cumsum(velocities * lasting[:, None], axis=0) - velocities * lasting[:, None]
        newest = commands.newest(ticks).clip(0)
        under_way = ((ticks - np.take(commands.times, newest)) / _SECOND).clip(0, lasting[newest])
        return np.diff(before[newest] + velocities[newest] * under_way[:, None], axis=0)

    def _closed(self, ticks: np.ndarray, angles: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return [T]: whether the gripper was told to close. Where no command says, the fingers do."""
        gripper = self._profile.gripper
        fingers = [angles[name] for name in self._profile.fingers]
        closed = np.zeros(len(ticks) - 1, bool)
        if not gripper:
            return closed
        travel = _travel(gripper)
        if fingers and travel:
            closed = _closed_by_fingers(np.mean(np.abs(fingers), axis=0), *travel)
        elif not self._grips.times:
            raise Unusable("It has no commands of the gripper, and the profile's fingers do not show what it did.")
        for t, index in enumerate(self._grips.newest(ticks[1:] - 1)):
            if index >= 0:
                closed[t] = self._grips.values[index]
        return closed


def _closed_by_fingers(opening: np.ndarray, when_open: float, when_closed: float) -> np.ndarray:
    """Return [T] from [T + 1]. Fingers stop on what they hold, so the way that they last moved counts, not where to."""
    noise = _FINGER_NOISE * abs(when_open - when_closed)
    closed = np.full(len(opening) - 1, abs(opening[0] - when_closed) < noise)
    anchor = opening[0]
    has_moved = False
    for t, now in enumerate(opening[1:]):
        if abs(now - anchor) > noise:
            closed[t:] = (now - anchor) * (when_closed - when_open) > 0
            if not has_moved:
                closed[:t] = not closed[t]
            anchor = now
            has_moved = True
    return closed


def _travel(gripper: GripperSection) -> tuple[float, float] | None:
    """Return the first number that differs between the messages to open and to close, as it is in each."""
    closing = dict(_leaves(gripper.close))
    for path, value in _leaves(gripper.open):
        other = closing.get(path, 0)  # a field that is left out is zero
        if type(value) in (int, float) and value != other:
            return value, other
    return None


def _asks_to_close(message: Any, gripper: GripperSection) -> bool:
    """An operator's trigger may send any width, so the nearer of the profile's two messages counts."""

    def distance(fields: dict[str, Any]) -> float:
        total = 0.0
        for path, wanted in _leaves(fields):
            value = message
            for part in path:
                value = value[part] if isinstance(part, int) else vars(value)[part]
            total += value != wanted if isinstance(wanted, str) else abs(float(value) - wanted)
        return total

    return distance(gripper.close) < distance(gripper.open)


def _leaves(fields: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Yield each number or text in a message's fields, with the names and indices that lead to it."""
    if isinstance(fields, dict | list):
        for part, value in fields.items() if isinstance(fields, dict) else enumerate(fields):
            yield from _leaves(value, (*path, part))
    else:
        yield path, fields
