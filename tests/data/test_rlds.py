"""RLDS, against what TensorFlow Datasets reads from files that it wrote. See written/write.py."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from vla_rl import Unusable, UserError
from vla_rl.cli import main
from vla_rl.data import read_episodes

WRITTEN = Path(__file__).with_name("written")
FIRST_SHARD = "1.0.0/tiny_arm-train.tfrecord-00000-of-00002"


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(WRITTEN / "tiny_arm", tmp_path / "tiny_arm"))


def usable(episodes):
    def is_usable(episode):
        try:
            return bool(episode.frames("image", [episode.length - 1]).size and episode.column("action").size)
        except Unusable:
            return False

    return [is_usable(episode) for episode in episodes]


@pytest.mark.parametrize(("split", "count"), [("train", 4), ("val", 2)])
def test_it_reads_what_tensorflow_reads(split, count):
    theirs = np.load(WRITTEN / "tiny_arm.npz")
    episodes = read_episodes({"path": WRITTEN / "tiny_arm", "split": split})
    assert len(episodes) == count
    for number, episode in enumerate(episodes):
        expected = {key.split("/", 2)[2]: theirs[key] for key in theirs if key.startswith(f"{split}/{number}/")}
        assert episode.success == expected.pop("success")
        assert episode.column("instruction").tolist() == [
            text.decode() for text in expected.pop("language_instruction")
        ]
        assert set(episode.cameras) == {"image", "wrist_image", "side", "packed"}
        for camera in episode.cameras:
            error = episode.frames(camera, range(episode.length)) - expected.pop(f"observation/{camera}").astype(int)
            assert np.abs(error).max() <= (6 if camera == "image" else 0)  # TensorFlow's JPEG decoder is inexact
        assert_array_equal(episode.column("state"), expected["observation/state"])
        for name, values in expected.items():
            assert_array_equal(episode.column(name), values, strict=True)


def test_tensorflow_is_never_imported():
    code = "import sys; from vla_rl.data import read_episodes as r; r(sys.argv[1])[0].length; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, WRITTEN / "tiny_arm"], text=True).split()
    assert "google.protobuf" in modules and not {"tensorflow", "torch"} & set(modules)


def test_it_is_cloned_from_named_columns(tmp_path):
    words = ["data.state_columns=[observation/joints,observation/ticks]", "data.cameras=[image]", "image_size=16"]
    words += ["actions=libero", "orientation=upright", "steps=1", "policy.width=8", f"out={tmp_path}"]
    assert main(["sft", f"data={WRITTEN / 'tiny_arm'}", *words]) == 0
    assert json.loads((tmp_path / "result.json").read_text())["frames"] == 2 + 3 + 4 + 2


def test_damage_spoils_only_the_episodes_that_it_touches(copy, capsys):
    shard = copy / FIRST_SHARD
    whole = shard.read_bytes()
    shard.write_bytes(whole[:100] + bytes([whole[100] ^ 1]) + whole[101:])
    assert usable(read_episodes(copy)) == [False, True, True, True]
    shard.write_bytes(whole[:-9])
    assert usable(read_episodes(copy)) == [True, False, True, True]
    shard.unlink()
    assert usable(read_episodes(copy)) == [True, True, False]
    assert "only 1 of the 2 files" in capsys.readouterr().err


@given(st.sampled_from([FIRST_SHARD, "1.0.0/features.json"]), st.floats(0, 1), st.binary(max_size=4), st.integers(0, 9))
def test_any_damage_gives_a_message_and_never_a_crash(tmp_path_factory, name, where, inserted, removed):
    root = tmp_path_factory.getbasetemp() / "damaged-rlds"
    shutil.copytree(WRITTEN / "tiny_arm", root, dirs_exist_ok=True)
    whole = (root / name).read_bytes()
    position = int(where * len(whole))
    (root / name).write_bytes(whole[:position] + inserted + whole[position + removed :])
    try:
        episodes = read_episodes(root)
    except UserError as error:
        assert "features.json" in str(error)
    else:
        assert name != FIRST_SHARD or usable(episodes)[-2:] == [True, True]


def test_an_unknown_split_or_two_data_sets_list_the_choices(copy):
    with pytest.raises(UserError, match=r"train.*val"):
        read_episodes({"path": copy, "split": "test"})
    shutil.copytree(copy / "1.0.0", copy / "2.0.0")
    with pytest.raises(UserError, match=r"1\.0\.0, 2\.0\.0"):
        read_episodes(copy)
