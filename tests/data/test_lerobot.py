import json
import shutil

import imageio.v3 as iio
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from vla_rl import UserError
from vla_rl.data import _lerobot_writer
from vla_rl.data._lerobot import read_frames
from vla_rl.types import LIBERO_ACTIONS, RESERVED_PLACEMENTS


def test_recorded_actions_replay_to_the_recorded_frames_and_to_success(demos, make_env):
    frames, table = read_frames(demos), pd.read_parquet(demos / "dataset/data/chunk-000/file-000.parquet")
    executed = np.stack(table["executed_action"])
    assert 0.05 < frames.disturbed.mean() < 0.4
    assert ((executed != frames.actions).any(1) == frames.disturbed).all()
    env = make_env(cameras=["wrist"], image_size=32)
    obs = env.reset(options={"placement": np.random.default_rng([0, 0, 0]).integers(RESERVED_PLACEMENTS)})[0]
    for row in np.flatnonzero(frames.episode == 0):
        np.testing.assert_array_equal(obs["state"][0], frames.state[row])  # each frame is from before its action
        assert np.abs(obs["wrist"][0].astype(int) - frames.images["wrist"][row]).mean() < 3
        obs, reward, *_ = env.step(executed[[row]])
    assert reward[0] == table["next.reward"][row] == 1


def test_the_layout_is_that_of_a_real_v3_data_set(demos, data_dir):
    ours, real = demos / "dataset", data_dir / "lerobot-v3"
    own, theirs = (json.loads((root / "meta/info.json").read_text()) for root in (ours, real))
    assert {key: type(value) for key, value in own.items()} == {key: type(theirs[key]) for key in own}
    for name in ("meta/tasks.parquet", "meta/episodes/chunk-000/file-000.parquet"):
        own, theirs = (set(pq.read_schema(root / name).names) for root in (ours, real))
        assert {column for column in theirs if "/" not in column and column != "episode_id"} <= own


def test_episodes_span_files_and_are_found_by_their_timestamps(tmp_path, monkeypatch):
    monkeypatch.setattr(_lerobot_writer, "_EPISODES_A_FILE", 2)
    writer = _lerobot_writer.LeRobotWriter(tmp_path, LIBERO_ACTIONS, {})
    texts = ["=SUM(1,2)", "<b>caf\xe9</b>", "=SUM(1,2)", "third", "third"]
    for index, text in enumerate(texts):
        vectors = {name: np.full((3 + index, 7), index, np.float32) for name in ("observation.state", "action")}
        writer.add(
            text,
            vectors | {"disturbed": np.zeros(3 + index, bool)},
            {"wrist": np.full((3 + index, 17, 17, 3), 50 * index, np.uint8)},
        )
    writer.close()
    frames = read_frames(tmp_path)
    assert [frames.instructions[task] for task in frames.task] == [texts[index] for index in frames.episode]
    np.testing.assert_allclose(frames.images["wrist"].mean((1, 2, 3)), 50 * frames.actions[:, 0], atol=2)
    row, key = pd.read_parquet(tmp_path / "meta/episodes").iloc[3], "videos/observation.images.wrist"
    video = iio.imread(tmp_path / key / f"chunk-000/file-{row[f'{key}/file_index']:03d}.mp4", plugin="pyav")
    assert video[round(20 * row[f"{key}/from_timestamp"]) :].mean((1, 2, 3)) == pytest.approx([150] * 6, abs=2)


@pytest.mark.parametrize(
    "pattern",
    ["videos/*wrist/*/*.mp4", "data/*/*.parquet", "meta/info.json", "meta/tasks.parquet", "meta/episodes/*/*"],
)
@pytest.mark.parametrize("keep", [0.5, None])
def test_a_half_copied_data_set_is_refused(demos, tmp_path, pattern, keep):
    victim = next(shutil.copytree(demos / "dataset", tmp_path / "copy").glob(pattern))
    victim.write_bytes(victim.read_bytes()[: int(keep * victim.stat().st_size)]) if keep else victim.unlink()
    with pytest.raises(UserError, match="Copy the data set again"):
        read_frames(tmp_path / "copy")
