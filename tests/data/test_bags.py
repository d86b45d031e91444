"""ROS bags: one that the mcap library wrote, and each container that rosbags writes."""

import io
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import yaml
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from vla_rl import Unusable, UserError
from vla_rl.data import read_episodes

WRITTEN = Path(__file__).with_name("written")
TICK = 10**8  # nanoseconds
JOINTS = {
    "joints": ["a", "b"],
    "cameras": {"front": "/front/image_raw"},
    "command": {"type": "trajectory", "topic": "/drive"},
    "actions": {"space": "joint_delta", "rate_hz": 10, "scale": [0.1, 0.1]},
    "limits": {"joints": {"a": [-1, 1], "b": [-1, 1]}, "step": 0.2, "speed": 1},
}
HAND = {
    "frame": "base",
    "pose": "/pose",
    "joints": ["a"],
    "cameras": {"front": "/front/image_raw"},
    "command": {"type": "pose", "topic": "/drive"},
    "gripper": {"topic": "/grip", "type": "std_msgs/msg/Float64", "open": {"data": 0.08}, "close": {"data": 0.0}},
    "actions": {"space": "end_effector_delta", "rate_hz": 10, "scale": [0.01] * 3 + [0.1] * 3},
    "limits": {"workspace": {axis: [-1, 1] for axis in "xyz"}, "step": 0.05, "speed": 1, "turn": 0.5, "turn_speed": 2},
}


def read(path, profile, tmp_path):
    (tmp_path / "arm.yaml").write_text(yaml.safe_dump(profile))
    return read_episodes({"path": path, "robot": tmp_path / "arm.yaml"})


class Recorder:
    def __init__(self, writer, is_ros1):
        self.writer, self.is_ros1, self.connections = writer, is_ros1, {}
        self.store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)

    def make(self, kind, *fields):
        return self.store.types[kind.replace("/", "/msg/")](*fields)

    def stamped(self, kind, *fields):
        header = self.make("std_msgs/Header", *[0] * self.is_ros1, self.make("builtin_interfaces/Time", 0, 0), "base")
        return self.make(kind, header, *fields)

    def pose(self, x):
        parts = self.make("geometry_msgs/Point", x, 0, 0.3), self.make("geometry_msgs/Quaternion", 1, 0, 0, 0)
        return self.stamped("geometry_msgs/PoseStamped", self.make("geometry_msgs/Pose", *parts))

    def frame(self, pixels):
        png = io.BytesIO()
        Image.fromarray(pixels).save(png, "PNG")
        return self.stamped("sensor_msgs/CompressedImage", "png", np.frombuffer(png.getvalue(), np.uint8))

    def write(self, topic, ticks, message):
        kind = message.__msgtype__
        if topic not in self.connections:
            self.connections[topic] = self.writer.add_connection(topic, kind, typestore=self.store)
        serialize = self.store.serialize_ros1 if self.is_ros1 else self.store.serialize_cdr
        self.writer.write(self.connections[topic], 10**18 + round(ticks * TICK), serialize(message, kind))


@contextmanager
def recording(path, container):
    if container == "ros1":
        writer = rosbag1.Writer(path.with_suffix(".bag"))
    else:
        writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[container.upper()])
    with writer:
        yield Recorder(writer, container == "ros1")


def record_reach(path, container, numbered, silent=()):
    """Targets advance by 5 mm a tick, and the arm follows at half that pace. The camera has half the rate."""
    with recording(path, container) as bag:
        for tick in range(11):
            bag.write("/pose", tick, bag.pose(0.0025 * tick))
            if tick % 2 == 0 and tick not in silent:
                bag.write("/front/image_raw/compressed", tick, bag.frame(numbered(tick)))
            bag.write("/drive", tick + 0.5, bag.pose(0.005 * (tick + 1)))
            bag.write("/grip", tick + 0.5, bag.make("std_msgs/Float64", 0.01 if tick >= 6 else 0.07))


def test_it_reads_what_the_mcap_library_reads(tmp_path, capsys):
    theirs = np.load(WRITTEN / "wave.npz")
    (episode,) = read(WRITTEN / "wave.mcap", JOINTS, tmp_path)
    assert_array_equal(episode.frames("front", range(4)), theirs["frames"][:4])
    assert_allclose(episode.column("state"), theirs["angles"][:4], atol=1e-7)
    assert_allclose(episode.column("action"), np.diff(theirs["angles"], axis=0) / 0.1, atol=1e-6)
    assert "the motion that was measured" in capsys.readouterr().err


@pytest.mark.parametrize("container", ["ros1", "sqlite3", "mcap"])
def test_steps_are_those_that_a_policy_would_have_taken(tmp_path, numbered, numbers, container):
    (tmp_path / "bags").mkdir()
    record_reach(tmp_path / "bags/open_the_drawer_success", container, numbered)
    (episode,) = read(tmp_path / "bags", HAND, tmp_path)
    assert (episode.instruction, episode.success, episode.fps) == ("open the drawer", True, 10)
    assert numbers(episode.frames("front", range(10))) == [0, 0, 2, 2, 4, 4, 6, 6, 8, 8]
    assert_allclose(episode.column("state")[:, 0], 0.0025 * np.arange(10), atol=1e-7)
    assert_allclose(episode.column("action"), [[0.5, 0, 0, 0, 0, 0, 1 if t >= 6 else -1] for t in range(10)], atol=1e-5)


def test_a_twist_counts_for_as_long_as_it_lasted(tmp_path, numbered):
    with recording(tmp_path / "servo", "sqlite3") as bag:
        for tick in range(4):
            bag.write("/pose", tick, bag.pose(0))
            bag.write("/front/image_raw", tick, bag.frame(numbered(tick)))
        for ticks, speed in ((0.5, 0.1), (1.75, 0.0)):
            vectors = (bag.make("geometry_msgs/Vector3", x, 0, 0) for x in (speed, 0))
            bag.write(
                "/drive", ticks, bag.stamped("geometry_msgs/TwistStamped", bag.make("geometry_msgs/Twist", *vectors))
            )
    profile = HAND | {"command": {"type": "twist", "topic": "/drive"}, "gripper": None}
    assert_allclose(read(tmp_path / "servo", profile, tmp_path)[0].column("action")[:, 0], [0.5, 0.75, 0], atol=1e-6)


def test_a_cut_bag_or_a_silent_camera_spoils_only_its_episode(tmp_path, numbered):
    (tmp_path / "bags").mkdir()
    for name, silent in (("a", ()), ("b", (2, 4, 6)), ("c", ())):
        record_reach(tmp_path / "bags" / name, "ros1", numbered, silent)
    cut = tmp_path / "bags/c.bag"
    cut.write_bytes(cut.read_bytes()[:5000])
    whole, silent, broken = read(tmp_path / "bags", HAND, tmp_path)
    assert whole.length == 10
    for episode, message in ((silent, "silent from 0.0 s on"), (broken, "rosbag reindex")):
        with pytest.raises(Unusable, match=message):
            _ = episode.length


def test_a_missing_profile_or_topic_lists_the_bags_topics(tmp_path):
    with pytest.raises(UserError, match=r"data\.robot=.*/front/image_raw, /joint_states"):
        read_episodes(WRITTEN / "wave.mcap")
    with pytest.raises(Unusable, match=r"no topic /pose.*/front/image_raw, /joint_states"):
        _ = read(WRITTEN / "wave.mcap", HAND, tmp_path)[0].length
