"""`vla-rl inspect data=` and `vla-rl export data=`."""

import json
import shutil

import av
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from vla_rl import data_sets
from vla_rl._output.video import VideoWriter
from vla_rl._support.framing import Framing
from vla_rl.cli import main
from vla_rl.data import LeRobotWriter, read_episodes
from vla_rl.data_sets import export_data, inspect_data
from vla_rl.types import LIBERO_ACTIONS

LENGTH = 40


def moving(seed, length=LENGTH, height=24, width=32):
    """A smooth picture that slides by a pixel in each frame."""
    coarse = np.random.default_rng(seed).integers(40, 256, (3, 4, 3), np.uint8)
    picture = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    return np.stack([np.roll(picture, step, 1) for step in range(length)])


def episode(seed):
    rng = np.random.default_rng(seed)
    columns = {
        "action": rng.uniform(-1, 1, (LENGTH, 7)).astype(np.float32),
        "observation.state": np.linspace(0, rng.uniform(1, 2, 8), LENGTH, dtype=np.float32),
        "time": 1e9 + np.arange(LENGTH) / 20,
        "next.reward": np.append(np.zeros(LENGTH - 1), seed % 2).astype(np.float32),
        "observation.force": rng.normal(size=(LENGTH, 3)).astype(np.float32),
    }
    return columns, {"front": moving(seed), "wrist": moving(100 + seed)}


def write(root, episodes, instruction="open the <drawer>", **settings):
    writer = LeRobotWriter(root, LIBERO_ACTIONS, {}, episodes_a_file=1, **settings)
    for columns, images in episodes:
        writer.add(instruction, columns, images)
    writer.close()
    return root


def write_video(path, frames, fps=10):
    path.parent.mkdir(exist_ok=True)
    video = VideoWriter(path, fps, *frames.shape[1:3], exact=True)
    video.write(frames)
    video.close()


def video_of(root, camera, number):
    return root / f"videos/observation.images.{camera}/chunk-000/file-{number:03d}.mp4"


def files(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_clean_data_are_counted_and_nothing_looks_wrong(tmp_path, capsys):
    episodes = [episode(seed) for seed in range(3)]
    waiting = episodes[1]  # an arm that waits is no frozen camera
    for values in (waiting[0]["observation.state"], *waiting[1].values()):
        values[5:35] = values[5]
    assert main(["inspect", f"data={write(tmp_path / 'data', episodes)}", f"out={tmp_path / 'out'}"]) == 0

    result = json.loads((tmp_path / "out/result.json").read_text())
    assert (result["problems"], result["unusable"], result["frames"]) == ([], [], 3 * LENGTH)
    assert result["tasks"] == {"open the <drawer>": {"episodes": 3, "success": 1, "failure": 2, "unknown": 0}}
    assert (result["cameras"]["wrist"], result["rates"]) == ({"32x24": 3}, {"20": 3})
    actions = np.concatenate([columns["action"] for columns, _ in episodes])
    for name in ("min", "max", "mean", "std"):
        assert_allclose(result["action"][name], getattr(actions, name)(0), atol=1e-6)
    assert "3 readable, 0 damaged" in capsys.readouterr().err
    assert "<drawer>" not in (tmp_path / "out/report.html").read_text()

    with Image.open(tmp_path / "out/contact_sheet.png") as sheet:
        last_cell = sheet.crop((sheet.width - 164, sheet.height - 124, sheet.width - 4, sheet.height - 4))
    assert np.abs(np.asarray(last_cell.resize((32, 24)), int) - episodes[-1][1]["wrist"][-1]).mean() < 4


def test_each_planted_fault_is_found_in_its_episode_and_nowhere_else(tmp_path):
    episodes = [episode(seed) for seed in range(11)]
    columns, images = zip(*episodes, strict=True)
    images[1]["wrist"][10:] = 0
    images[2]["front"][:] = images[2]["front"][0]
    images[3]["front"][8:33] = images[3]["front"][8]
    columns[5]["time"][17:] += 0.05
    columns[6]["time"][9] -= 1
    columns[7]["action"][:] = 0
    data = write(tmp_path / "data", [*episodes, episodes[0]])
    shutil.copy(video_of(data, "front", 4), video_of(data, "wrist", 4))
    for camera in ("front", "wrist"):  # two encodings of the same frames may differ
        shutil.copy(video_of(data, camera, 0), video_of(data, camera, 11))
    video_of(data, "wrist", 8).unlink()
    write_video(video_of(data, "front", 9), images[9]["front"][:30], fps=20)
    table = data / "data/chunk-000/file-010.parquet"
    table.write_bytes(table.read_bytes()[:100])

    result = inspect_data(data, tmp_path / "out")
    found = {(int(problem["episode"][-2:]), problem["kind"]): problem["text"] for problem in result["problems"]}
    assert found == {
        (1, "blank_camera"): "wrist is black in 30 of 40 frames, first at frame 10.",
        (2, "frozen_camera"): "front is frozen: nothing moves in it.",
        (3, "frozen_camera"): "front is frozen from frame 8 to 32, while the state changes.",
        (4, "same_cameras"): "wrist shows the same frames as front.",
        (5, "gap"): "Frames are missing after frame 16 (gaps in all: 1).",
        (6, "time_order"): "Its time stands still or goes back, first after frame 8.",
        (7, "constant_action"): "Its action never changes.",
        (8, "missing_camera"): "It has rows, and no frames of wrist.",
        (11, "duplicate"): "It is a copy of episode_000000.",
    }
    assert [entry["name"] for entry in result["unusable"]] == ["episode_000009", "episode_000010"]
    assert "40 rows, and only 30 frames" in result["unusable"][0]["cause"]
    assert (result["episodes"], result["listed"]) == (10, 12)
    some = inspect_data(data, tmp_path / "some", episodes=2)
    assert [entry["name"] for entry in some["by_episode"]] == ["episode_000000", "episode_000011"]


def test_actions_that_do_not_fit_their_meaning_are_named(tmp_path):
    columns, images = episode(0)
    columns["action"] *= np.float32([50, 1, 1, 0, 1, 1, 1])
    result = inspect_data(write(tmp_path / "data", [(columns, images)]), tmp_path / "out")
    constant, large = result["problems"]
    assert "[3] never change" in constant["text"] and large["kind"] == "action_range"


def test_an_export_reads_back_as_its_source(tmp_path):
    framing = Framing(24, turn={"wrist": 180})
    data = write(tmp_path / "data", [episode(seed) for seed in range(3)], framing=framing)
    write_video(video_of(data, "wrist", 2), moving(0, length=30), fps=20)
    assert main(["export", f"data={data}", f"out={tmp_path / 'out'}"]) == 0

    result = json.loads((tmp_path / "out/result.json").read_text())
    assert (result["episodes"], [entry["name"] for entry in result["unusable"]]) == (2, ["episode_000002"])
    assert len(list((tmp_path / "out").rglob("*.mp4"))) == 4
    for old, new in zip(read_episodes(data)[:2], read_episodes(tmp_path / "out"), strict=True):
        assert (new.instruction, new.success, new.conventions) == (old.instruction, old.success, old.conventions)
        for name in ("action", "state", "time", "gripper"):
            assert_array_equal(new.column(name), old.column(name))
        assert_array_equal(new.column("original.observation.force"), old.column("observation.force"))
        for camera in old.cameras:
            assert np.abs(np.stack([*new.stream(camera)]) - old.frames(camera, range(LENGTH)).astype(int)).mean() < 2


def test_unlike_videos_become_one_data_set_in_lerobots_layout(tmp_path):
    shapes = {"a": (24, 33), "b": (24, 33), "c": (48, 40)}
    for seed, (name, shape) in enumerate(shapes.items()):
        write_video(tmp_path / f"videos/{name}.mp4", moving(seed, 5 + seed, *shape))
    (tmp_path / "videos/labels.csv").write_text("video,instruction,success\na,lift,1\nb,push,0\nc,lift,\n")
    result = export_data(tmp_path / "videos", tmp_path / "out")
    (change,) = result["changes"]
    assert change["name"] == "c.mp4" and "from 40x48 to 33x24" in change["change"]
    assert [each.success for each in read_episodes(tmp_path / "out")] == [True, False, None]

    root = tmp_path / "out/dataset"
    info = json.loads((root / "meta/info.json").read_text())
    (key,) = [name for name, feature in info["features"].items() if feature["dtype"] == "video"]
    table = pq.read_table(root / "data").to_pandas()
    tasks = pd.read_parquet(root / "meta/tasks.parquet")
    assert list(table["index"]) == list(range(info["total_frames"])) and info["fps"] == 10
    for row in pd.read_parquet(root / "meta/episodes").to_dict("records"):
        own = table[row["dataset_from_index"] : row["dataset_to_index"]]
        assert set(tasks.index[own["task_index"]]) == set(row["tasks"])
        place = {name: row[f"videos/{key}/{name}"] for name in ("chunk_index", "file_index")}
        with av.open(root / info["video_path"].format(video_key=key, **place)) as video:
            times = [frame.time for frame in video.decode(video=0)]
        assert_allclose(times, row[f"videos/{key}/from_timestamp"] + own["timestamp"], atol=1e-4)


def test_a_task_that_changes_on_the_way_is_exported_frame_by_frame(tmp_path, data_dir):
    data = data_dir / "faults/lerobot-two-tasks-in-episode/data"
    export_data(data, tmp_path)
    old, new = (read_episodes(source)[0].column("instruction").tolist() for source in (data, tmp_path))
    assert new == old and len(set(new)) == 2


@pytest.mark.parametrize(("command", "stopped_in"), [("inspect", "_inspect.survey"), ("export", "_export._frames")])
def test_a_stopped_run_resumes_to_the_same_result(tmp_path, monkeypatch, command, stopped_in):
    data = write(tmp_path / "data", [episode(seed) for seed in range(3)])
    assert main([command, f"data={data}", f"out={tmp_path / 'whole'}"]) == 0
    module, _, name = stopped_in.partition(".")
    work = getattr(getattr(data_sets, module), name)
    seen = []

    def stop_once(episode, *arguments):
        seen.append(episode.name)
        if seen.count("episode_000002") == 1 and episode.name == "episode_000002":
            raise KeyboardInterrupt
        return work(episode, *arguments)

    monkeypatch.setattr(f"vla_rl.data_sets.{stopped_in}", stop_once)
    words = [command, f"data={data}", f"out={tmp_path / 'run'}", "resume=true"]
    assert main(words) == 130 and not (tmp_path / "run/dataset").exists()
    before = len(seen)
    assert main(words) == 0
    assert set(seen[before:]) == {"episode_000002"}
    assert (tmp_path / "run/result.json").read_text() == (tmp_path / "whole/result.json").read_text()
    assert files(tmp_path / "run/dataset") == files(tmp_path / "whole/dataset")


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("inspect", "or else data=PATH"),
        ("export data=stills policy=x", "or else data=PATH"),
        ("export policy=x fps=10", "fps applies to data="),
        ("inspect data=stills gpus=2", "apply to policy="),
        ("inspect data=broken", "No episode can be read"),
        ("export data=broken", "No episode can be read"),
        ("export data=stills", "Give fps="),
    ],
)
def test_refusals_leave_no_folder(tmp_path, monkeypatch, refusal, words, named):
    monkeypatch.chdir(tmp_path)
    for folder in ("stills", "broken"):
        (tmp_path / folder).mkdir()
    for index, frame in enumerate(moving(0, length=3)):
        Image.fromarray(frame).save(f"stills/{index}.png")
    (tmp_path / "broken/a.mp4").write_bytes(b"not a video")
    assert named in refusal(*words.split(), "out=out")
    assert not (tmp_path / "out").exists()
