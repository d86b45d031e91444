"""ROS 1 and ROS 2 bags, an episode each. The arm's profile says which topics to read, and what they mean."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from vla_rl._support.console import say
from vla_rl._support.errors import Unusable, UserError
from vla_rl.data._folders import label_files
from vla_rl.data._names import episode_name, order_cameras
from vla_rl.data._recording import Conventions, Recording, check_downloaded
from vla_rl.real import IMAGE_TYPES, Actions, MessageLog, Profile, RecordedSteps, load_profile, whole_frame

_MOST_DELTA = 1.05  # a policy's deltas are cut at 1
_MAX_LISTED_TOPICS = 30
_REMEDY = "If its recording was cut off, `rosbag reindex` or `mcap recover` may mend it."


def read_bags(source: Path, paths: list[Path], tables: list[Path], robot: str | None) -> list[Recording]:
    """Return an episode for each of `paths`: a file, or the folder of a ROS 2 bag."""
    if robot is None:
        has = ""
        with suppress(Unusable), _opened(paths[0]) as bag:
            has = f" {paths[0].name} has: {bag.topics()}."
        raise UserError(f"ROS bags need the arm's profile, which names their topics. Give data.robot=FILE.{has}")
    profile = load_profile(robot)
    warned: set[str] = set()
    episodes: dict[Path, Recording] = {
        path: _Episode(episode_name(source, path), path, profile, warned) for path in paths
    }
    return label_files(source, episodes, tables)


class _Bag:
    """An open bag. Only ROS's standard types are read: rosbags would compile code from a bag's own definitions."""

    def __init__(self, reader: rosbag1.Reader | rosbag2.Reader) -> None:
        self._reader = reader
        self._is_ros1 = isinstance(reader, rosbag1.Reader)
        self._store = _typestore(Stores.ROS1_NOETIC if self._is_ros1 else Stores.ROS2_JAZZY)

    def topics(self) -> str:
        """Return the topics' names, for a message."""
        names = sorted({connection.topic for connection in self._reader.connections})
        return (
            ", ".join(names[:_MAX_LISTED_TOPICS]) + (", ..." if len(names) > _MAX_LISTED_TOPICS else "") or "no topics"
        )

    def knows(self, kind: str) -> bool:
        """Return whether messages of this type can be read."""
        return kind in self._store.types

    def connections(self, topic: str, kinds: Sequence[str]) -> list[Any]:
        """Return the publishers of a topic, which must have one of these types. ROS 1 may leave out the first slash."""
        found = [each for each in self._reader.connections if each.topic.lstrip("/") == topic.lstrip("/")]
        for connection in found:
            if connection.msgtype not in kinds:
                raise Unusable(f"{topic} is a {connection.msgtype}, and the profile needs a {' or '.join(kinds)}.")
        return found

    def required(self, topics: Sequence[str], kinds: Sequence[str]) -> list[Any]:
        """Return the publishers of the first of these topics that the bag has."""
        for topic in topics:
            found = self.connections(topic, kinds)
            if found:
                return found
        raise Unusable(f"It has no topic {topics[0]}, which the profile names. It has: {self.topics()}.")

    def camera(self, topic: str) -> list[Any]:
        """Return a camera's publishers. To save space, people often record only its compressed topic."""
        return self.required([topic, f"{topic}/compressed", topic.removesuffix("/compressed")], IMAGE_TYPES)

    def entries(self, connections: list[Any], start: int | None = None, stop: int | None = None) -> Iterator[tuple]:
        """Yield the connection, time and bytes of each message, in the order of their times."""
        with _complaints():
            yield from self._reader.messages(connections, start, stop)

    def message(self, connection: Any, data: bytes) -> Any:
        """Return a message, from its bytes."""
        deserialize = self._store.deserialize_ros1 if self._is_ros1 else self._store.deserialize_cdr
        with _complaints():
            return deserialize(data, connection.msgtype)


class _Episode(Recording):
    """It keeps its states and actions once they are read, since finding them takes a pass over the whole bag."""

    def __init__(self, name: str, path: Path, profile: Profile, warned: set[str]) -> None:
        self.name = name
        self.cameras = order_cameras(profile.cameras)
        self.fps = float(profile.actions.rate_hz)
        self.conventions = Conventions(Actions(profile).spec, self.cameras)
        self._path = path
        self._profile = profile
        self._warned = warned  # shared by the data set's episodes

    @contextmanager
    def _open(self) -> Iterator[_Bag]:
        try:
            with _opened(self._path) as bag:
                yield bag
        except UserError as error:
            raise Unusable(f"{self.name}: {error}") from None

    @functools.cached_property
    def _steps(self) -> RecordedSteps:
        log = MessageLog(self._profile)
        with self._open() as bag:
            cameras = {name: bag.camera(topic) for name, topic in self._profile.cameras.items()}
            topics = {topic: bag.required([topic], [kind]) for topic, kind in log.needed.items()}
            topics |= {topic: bag.connections(topic, [kind]) for topic, kind in log.optional.items() if bag.knows(kind)}
            topic_of = {each.id: topic for topic, found in topics.items() for each in found}
            wanted = {each.id: each for found in (*topics.values(), *cameras.values()) for each in found}
            for connection, time, data in bag.entries(list(wanted.values())):
                if connection.id in topic_of:
                    log.add(topic_of[connection.id], time, bag.message(connection, data))
                for name, found in cameras.items():
                    if any(each.id == connection.id for each in found):
                        log.add_frame(name, time)
            steps = log.steps()
        self._check(steps)
        return steps

    def _check(self, steps: RecordedSteps) -> None:
        profile = self._profile
        if not steps.has_commands:
            self._warn(f"has nothing on {profile.command.topic}, so its actions are the motion that was measured.")
        motion = np.abs(steps.actions[:, : len(profile.actions.scale)])
        if profile.actions.space != "joint_position" and motion.max() > _MOST_DELTA:
            self._warn("moves further in a step than actions.scale lets a policy. Raise that, or actions.rate_hz.")

    def _warn(self, complaint: str) -> None:
        if complaint not in self._warned:
            self._warned.add(complaint)
            say(f"Warning: {self.name}, and maybe others, {complaint}")

    def _count(self) -> int:
        return len(self._steps.actions)

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        times = self._steps.frame_times[camera][indices].tolist()  # a slow camera's frame serves several steps
        topic = self._profile.cameras[camera]
        done = 0
        with self._open() as bag:
            for connection, time, data in bag.entries(bag.camera(topic), times[0], times[-1] + 1):
                if done == len(times) or time != times[done]:
                    continue
                try:
                    pixels = whole_frame(bag.message(connection, data))
                except UserError as error:
                    raise Unusable(f"{topic} cannot be read: {error}.") from None
                while done < len(times) and time == times[done]:
                    done += 1
                    yield pixels

    def _column_names(self) -> Sequence[str]:
        return ("action", "state")

    def _column(self, name: str) -> np.ndarray | None:
        if name == "gripper" and self._profile.gripper:
            return self._steps.actions[:, -1].copy()
        values = {"action": self._steps.actions, "state": self._steps.state}.get(name)
        return None if values is None else values.copy()


@contextmanager
def _opened(path: Path) -> Iterator[_Bag]:
    if path.is_file():
        check_downloaded(path)
    with _complaints():
        reader = (rosbag1.Reader if path.name.endswith((".bag", ".bag.active")) else rosbag2.Reader)(path)
        reader.open()
    with closing(reader):
        yield _Bag(reader)


@contextmanager
def _complaints() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # on damage, rosbags lets through whatever its parsers and decompressors raise
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise Unusable(f"The bag cannot be read: {cause}. {_REMEDY}") from None


@functools.cache
def _typestore(release: Stores) -> Any:
    return get_typestore(release)
