import io
import json
import shutil
from contextlib import suppress

import huggingface_hub
import imageio.v3 as iio
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from vla_rl import UserError
from vla_rl._support.errors import Unusable
from vla_rl.data import LeRobotWriter, read_episodes
from vla_rl.types import LIBERO_ACTIONS, RESERVED_PLACEMENTS


def test_recorded_actions_replay_to_the_recorded_frames_and_to_success(demos, make_env):
    episode, table = read_episodes(demos)[0], pd.read_parquet(demos / "dataset/data/chunk-000/file-000.parquet")
    executed, state = episode.column("executed_action"), episode.column("state")
    wrist = episode.frames("wrist", range(episode.length))
    assert (episode.cameras, episode.success, episode.fps) == (("agentview", "wrist"), True, 20)
    assert 0.05 < table["disturbed"].mean() < 0.4
    assert ((executed != episode.column("action")).any(1) == episode.column("disturbed")).all()
    env = make_env(cameras=["wrist"], image_size=32)
    obs = env.reset(options={"placement": np.random.default_rng([0, 0, 0]).integers(RESERVED_PLACEMENTS)})[0]
    for row in range(episode.length):
        np.testing.assert_array_equal(obs["state"][0], state[row])  # each frame is from before its action
        assert np.abs(obs["wrist"][0].astype(int) - wrist[row]).mean() < 3
        obs, reward, *_ = env.step(executed[[row]])
    assert reward[0] == table["next.reward"][row] == 1


def test_the_layout_is_that_of_a_real_v3_data_set(demos, data_dir):
    ours, real = demos / "dataset", data_dir / "lerobot-v3"
    own, theirs = (json.loads((root / "meta/info.json").read_text()) for root in (ours, real))
    assert {key: type(value) for key, value in own.items()} == {key: type(theirs[key]) for key in own}
    for name in ("meta/tasks.parquet", "meta/episodes/chunk-000/file-000.parquet"):
        own, theirs = (set(pq.read_schema(root / name).names) for root in (ours, real))
        assert {column for column in theirs if "/" not in column and column != "episode_id"} <= own


def test_episodes_span_files_and_are_found_by_their_timestamps(tmp_path):
    writer = LeRobotWriter(tmp_path, LIBERO_ACTIONS, {}, episodes_a_file=2)
    texts = ["=SUM(1,2)", "<b>caf\xe9</b>", "=SUM(1,2)", "third", "third"]
    for index, text in enumerate(texts):
        vectors = {name: np.full((3 + index, 7), index, np.float32) for name in ("observation.state", "action")}
        writer.add(
            text,
            vectors | {"disturbed": np.zeros(3 + index, bool)},
            {"wrist": np.full((3 + index, 17, 17, 3), 50 * index, np.uint8)},
        )
    writer.close()
    episodes = read_episodes(tmp_path)
    assert [episode.instruction for episode in episodes] == texts
    for index, episode in enumerate(episodes):
        assert (episode.column("action") == index).all()
        np.testing.assert_allclose(episode.frames("wrist", range(3 + index)).mean((1, 2, 3)), 50 * index, atol=2)
    row, key = pd.read_parquet(tmp_path / "meta/episodes").iloc[3], "videos/observation.images.wrist"
    video = iio.imread(tmp_path / key / f"chunk-000/file-{row[f'{key}/file_index']:03d}.mp4", plugin="pyav")
    assert video[round(20 * row[f"{key}/from_timestamp"]) :].mean((1, 2, 3)) == pytest.approx([150] * 6, abs=2)


@pytest.mark.parametrize(
    "pattern",
    ["videos/*wrist/*/*.mp4", "data/*/*.parquet", "meta/info.json", "meta/episodes/*/*"],
)
@pytest.mark.parametrize("keep", [0.5, None])
def test_a_half_copied_data_set_is_refused(demos, tmp_path, pattern, keep):
    victim = next(shutil.copytree(demos / "dataset", tmp_path / "copy").glob(pattern))
    victim.write_bytes(victim.read_bytes()[: int(keep * victim.stat().st_size)]) if keep else victim.unlink()
    with pytest.raises(UserError, match=r"Copy the data set again|cannot be read|no camera 'wrist'. It has: agentview"):
        episode = read_episodes(tmp_path / "copy")[0]
        episode.column("action")
        episode.frames("wrist", [0])


@pytest.fixture
def make_set(tmp_path, film, numbered):
    """Three episodes of 10 frames, laid out by LeRobot's description. Frame t of episode e shows 10 e + t."""

    def png(number):
        Image.fromarray(numbered(number)).save(file := io.BytesIO(), "png")
        return {"bytes": file.getvalue(), "path": None}

    def write(name, table):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, root / name, row_group_size=7)

    def make(version, columns=None, stats=None, **changes):
        index, columns, key = np.arange(30), columns or {}, "observation.images.top"
        actions = pa.FixedSizeListArray.from_arrays(np.repeat(index, 2) * np.tile([1.0, -1.0], 30), 2)
        table = {"episode_index": index // 10, "actions": actions, "wrist_image": [png(n) for n in index]}
        table = pa.table(table | columns)
        features = {"wrist_image": {"dtype": "image"}, key: {"dtype": "video"}}
        features["actions"] = {"dtype": "float64", "names": {"motors": ["elbow", "gripper.pos"]}}
        info = {"codebase_version": version, "fps": 10, "chunks_size": 2}
        info["features"] = features | {name: {"dtype": "float32"} for name in columns}
        rows = [{"episode_index": e, "tasks": [f"tf.Tensor(b'task {e}', shape=(), dtype=string)"]} for e in range(3)]
        (root / "meta").mkdir(parents=True)
        if version == "v3.0":
            info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
            info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
            for e, row in enumerate(rows):
                row |= {"length": 10, "data/file_index": 1, f"videos/{key}/from_timestamp": float(e)}
            write("meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(rows))
            write("data/chunk-000/file-001.parquet", table)
            film(root / f"videos/{key}/chunk-000/file-000.mp4", range(30), "libsvtav1", g="2", preset="12")
        else:
            info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
            info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
            (root / "meta/episodes.jsonl").write_text("".join(json.dumps(row | {"length": 10}) + "\n" for row in rows))
            for e in range(3):
                write(f"data/chunk-00{e // 2}/episode_00000{e}.parquet", table.slice(10 * e, 10))
                film(root / f"videos/chunk-00{e // 2}/{key}/episode_00000{e}.mp4", range(10 * e, 10 * e + 10))
        (root / "meta/info.json").write_text(json.dumps(info | changes))
        if stats:
            (root / "meta/stats.json").write_text(json.dumps(stats))
        return root

    root = tmp_path / "set"
    return make


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_each_version_is_read_in_place(make_set, numbers, version):
    episodes = read_episodes(make_set(version, {"progress": np.arange(30) / 30}))
    assert [episode.name for episode in episodes] == ["episode_000000", "episode_000001", "episode_000002"]
    for e, episode in enumerate(episodes):
        assert (episode.instruction, episode.cameras, episode.success) == (f"task {e}", ("top", "wrist_image"), None)
        steps = 10 * e + np.arange(10)
        for camera in episode.cameras:
            assert numbers(episode.frames(camera, [9, 0, 5, 9])) == list(steps[[9, 0, 5, 9]])
        np.testing.assert_array_equal(episode.column("action"), np.c_[steps, -steps])
        np.testing.assert_array_equal(episode.column("gripper"), -steps)
        np.testing.assert_array_equal(episode.column("progress"), steps / 30)
        assert episode.column("state") is None


def test_a_shared_file_is_not_read_again_for_each_episode(make_set, monkeypatch):
    episodes, reads, read = read_episodes(make_set("v3.0")), [], pq.ParquetFile.read_row_group
    monkeypatch.setattr(pq.ParquetFile, "read_row_group", lambda *a, **k: reads.append(a[1]) or read(*a, **k))
    for episode in episodes:
        episode.column("action")
    assert reads == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("column", "values", "peak", "expected"),
    [
        ("next.success", np.arange(30) == 15, None, [False, True, False]),
        ("next.success", np.zeros(30, bool), 0, [None] * 3),
        ("next.reward", 1.0 * (np.arange(30) == 19), 1, [False, True, False]),
        ("next.reward", 1.0 * (np.arange(30) == 19), None, [None, True, None]),
        ("next.reward", np.zeros(30), 0, [None] * 3),
        ("next.reward", np.linspace(0, 1, 30), 1, [None] * 3),
    ],
)
def test_success_comes_only_from_columns_that_mean_it(make_set, column, values, peak, expected):
    root = make_set("v2.0", {column: values}, None if peak is None else {column: {"max": [peak]}})
    assert [episode.success for episode in read_episodes(root)] == expected


@pytest.mark.parametrize(
    "change",
    [
        {"codebase_version": "v4.0"},
        {"features": []},
        {"chunks_size": 0},
        {"data_path": "data/{shard}.parquet"},
        {"data_path": "{episode_index.__class__}"},
        {"data_path": "../set/{episode_index}.parquet"},
        {"video_path": "/{video_key}.mp4"},
        {"video_path": None},
    ],
)
def test_the_field_that_cannot_be_understood_is_named(make_set, change):
    with pytest.raises(UserError, match=f"cannot understand {next(iter(change))}"):
        read_episodes(make_set("v2.1", **change))


def test_a_short_video_spoils_only_its_episode(make_set, film, numbers):
    root = make_set("v2.1")
    film(next(root.glob("videos/*/*/episode_000001.mp4")), range(4))
    _, short, sound = read_episodes(root)
    with pytest.raises(Unusable, match="ends after 4 frames"):
        short.frames("top", [9])
    assert numbers(sound.frames("top", [9])) == [29]


def test_a_hub_data_set_is_fetched_as_it_is_needed(make_set, tmp_path, monkeypatch, numbers):
    remote, cache, fetched = make_set("v2.1"), tmp_path / "snapshots/abc123", []

    def download(repository, name, repo_type, revision):
        if repository != "some/set":
            raise FileNotFoundError
        assert (repo_type, revision) == ("dataset", None if name == "meta/info.json" else "abc123")
        fetched.append(name)
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote / name, cache / name)

    def offline(*_, **__):
        raise ConnectionError

    names = [str(path.relative_to(remote)) for path in remote.rglob("*") if path.is_file()]
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: names)
    episodes = read_episodes("some/set")
    assert fetched == ["meta/info.json", "meta/episodes.jsonl"]
    assert numbers(episodes[2].frames("top", [3])) == numbers(episodes[2].frames("top", [3])) == [23]
    assert fetched[2:] == ["videos/chunk-001/observation.images.top/episode_000002.mp4"]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    assert numbers(read_episodes("some/set")[2].frames("top", [4])) == [24]
    with pytest.raises(UserError, match="neither a folder nor"):
        read_episodes("some/other")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="no data set"):  # a slip in a local path is not sent anywhere
        read_episodes("snapshots/typo")


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_damage_anywhere_gives_a_message_and_never_a_crash(make_set, version):
    root, rng = make_set(version, {"next.reward": np.zeros(30)}), np.random.default_rng(0)
    for path in sorted(path for path in root.rglob("*") if path.is_file()):
        sound = path.read_bytes()
        for _ in range(8):
            damaged = np.frombuffer(sound, np.uint8).copy()
            damaged[rng.integers(len(sound), size=2)] = rng.integers(32, 127, 2)
            path.write_bytes(damaged.tobytes())
            try:
                episodes = read_episodes(root)
            except UserError:
                continue
            for episode in episodes:
                assert isinstance(episode.instruction, str) and episode.success in (None, True, False)
                with suppress(Unusable):
                    episode.column("gripper")
                    for camera in episode.cameras:
                        episode.frames(camera, [0, 9])
        path.write_bytes(sound)


EPISODES = "meta/episodes/chunk-000/file-000.parquet"


def change_episodes(root, **columns):
    pd.read_parquet(root / EPISODES).assign(**columns).to_parquet(root / EPISODES)


def test_rows_are_found_where_a_stale_file_index_does_not_point(make_set, numbers):
    root = make_set("v3.0")
    table = pq.read_table(root / "data/chunk-000/file-001.parquet")
    pq.write_table(table.slice(0, 10), root / "data/chunk-000/file-001.parquet")
    pq.write_table(table.slice(10), root / "data/chunk-000/file-002.parquet")
    (root / "data/chunk-000/file-000.parquet").write_bytes(b"cut")
    change_episodes(root, **{"data/file_index": [1, 1, 7]})
    for index, episode in enumerate(read_episodes(root)):
        assert episode.column("action")[:, 0].tolist() == list(range(10 * index, 10 * index + 10))
        assert numbers(episode.frames("wrist_image", [9])) == [10 * index + 9]


@pytest.mark.parametrize(
    ("starts", "ends", "frames"), [([0, 0.6, 2], [0.6, 1.6, 3], 6), ([0, 0.9, 2], [0.9, 1.9, 2.9], 9)]
)
def test_an_episode_that_dropped_frames_never_ends_on_the_next_ones(make_set, numbers, starts, ends, frames):
    root, key = make_set("v3.0"), "videos/observation.images.top"
    change_episodes(root, **{f"{key}/from_timestamp": starts, f"{key}/to_timestamp": ends})
    short, whole, last = read_episodes(root)
    with pytest.raises(Unusable, match=f"10 rows, and only {frames} frames"):
        short.frames("top", [0])
    assert numbers(whole.frames("top", [0, 9])) == [frames, frames + 9]
    assert numbers(last.frames("top", [9])) == [29]  # also where its end is given as the time of its last frame


@pytest.mark.parametrize(
    ("version", "name"), [("v3.0", "meta/episodes/chunk-000/file-001.parquet"), ("v2.1", "meta/episodes.jsonl")]
)
def test_an_interrupted_session_spoils_only_its_own_episodes(make_set, numbers, capsys, version, name):
    root = make_set(version)
    with (root / name).open("ab") as file:
        file.write(b"PAR1 and no footer" if version == "v3.0" else b'{"episode_index": 3, "tas')
    *earlier, damaged = read_episodes(root)
    assert [numbers(episode.frames("top", [0])) for episode in earlier] == [[0], [10], [20]]
    assert name in capsys.readouterr().err
    with pytest.raises(Unusable, match=name):
        damaged.frames("top", [0])


@pytest.mark.parametrize("pattern", ["meta/episodes/*/*", "data/*/*", "videos/*/*/*"])
def test_a_git_lfs_pointer_gets_the_right_advice(make_set, pattern):
    root = make_set("v3.0")
    next(root.glob(pattern)).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(UserError, match=r"Run `git lfs pull` in its folder\.$"):
        episode = read_episodes(root)[0]
        episode.column("action")
        episode.frames("top", [0])


@pytest.mark.parametrize("changes", [{}, {"features": {"observation.images.top": {"dtype": "video"}}}])
def test_a_missing_video_is_named(make_set, changes):
    root = make_set("v3.0", **changes)
    shutil.rmtree(root / "videos")
    episode = read_episodes(root)[0]
    assert episode.cameras == (("top",) if changes else ("wrist_image",))
    with pytest.raises(Unusable, match=r"videos/observation.images.top/chunk-000/file-000.mp4 is missing"):
        episode.frames("top", [0])
