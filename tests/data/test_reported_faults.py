"""Inputs that have been misread, after public bug reports. Each goes through the commands, as a user's would."""

import json

import numpy as np
import pytest

from vla_rl.cli import main
from vla_rl.data import read_episodes

CUBE, DRAWER = "put the cube in the box", "open the drawer"


@pytest.fixture
def faults(data_dir):
    return data_dir / "faults"


@pytest.fixture
def inspect(faults, tmp_path):
    def run(name):
        assert main(["inspect", f"data={faults / name}", f"out={tmp_path}"]) == 0
        return json.loads((tmp_path / "result.json").read_text())

    return run


@pytest.mark.parametrize("kind", ["video", "image"])
def test_a_stale_file_index(faults, inspect, kind):
    result = inspect(f"lerobot-stale-file-index/{kind}")
    assert (result["episodes"], result["frames"], result["unusable"]) == (6, 72, [])
    assert [each.instruction for each in read_episodes(faults / "lerobot-stale-file-index" / kind)] == [
        CUBE,
        DRAWER,
    ] * 3


def test_episode_numbers_in_names(inspect):
    expected = {"put the bowl on the plate": {"episodes": 4, "success": 3, "failure": 1, "unknown": 0}}
    assert inspect("names-episode-number/videos")["tasks"] == expected


def test_a_short_window_of_video(inspect):
    (short,) = inspect("lerobot-short-video-window/data")["unusable"]
    assert short["name"] == "episode_000000" and "12" in short["cause"] and "8" in short["cause"]


def test_an_interrupted_session(inspect):
    result = inspect("lerobot-interrupted/data")
    assert result["episodes"] == 4 and ".parquet" in result["unusable"][0]["cause"]


def test_two_tasks_in_an_episode(faults):
    instructions = read_episodes(faults / "lerobot-two-tasks-in-episode/data")[0].column("instruction")
    assert np.flatnonzero(instructions == CUBE).tolist() == list(range(6, 12))


@pytest.mark.parametrize(("name", "count"), [("rlds", 1), ("hdf5-aloha/data", 2), ("video-other-suffixes/videos", 6)])
def test_other_formats(inspect, name, count):
    result = inspect(name)
    assert result["episodes"] == count
    assert "aloha" not in name or (result["frames"], list(result["cameras"])) == (24, ["top"])


def test_bridge_cameras_that_are_flagged_as_absent_but_show_something(faults):
    (episode,) = read_episodes(faults / "rlds")
    assert episode.cameras == ("image_0", "image_1", "image_2")  # the fourth is black


def test_columns_with_other_names(faults, tmp_path, refusal):
    words = ["sft", f"data={faults / 'lerobot-split-state/data'}", "actions=libero", "orientation=upright", "steps=1"]
    words += ["image_size=16", "policy.width=8", f"out={tmp_path / 'cloned'}"]
    for key, column in (("action", "action.joint_position"), ("state", "observation.state.joint_position")):
        message = refusal(*words)
        assert f"data.{key}_columns" in message and column in message
        words.append(f"data.{key}_columns=[{column}]")
    assert main(words) == 0


@pytest.mark.parametrize(("name", "advice"), [("lfs-pointers", "git lfs pull"), ("missing-videos", "videos/")])
def test_files_that_are_not_there(faults, tmp_path, refusal, name, advice):
    assert advice in refusal(
        "progress", "score", "model=counter", f"data={faults}/lerobot-{name}/data", f"out={tmp_path}"
    )


def test_a_black_camera(inspect):
    assert {
        problem["episode"] for problem in inspect("black-camera/videos")["problems"] if "camera" in problem["kind"]
    } == {"b.mp4"}
