import json
import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from vla_rl import UserError
from vla_rl._imitation._loss import chunk_targets
from vla_rl.checkpoint import load_policy
from vla_rl.cli import main
from vla_rl.data import LeRobotWriter, _frames, read_episodes
from vla_rl.data._layout import find_layout
from vla_rl.policies import Mini, _mini
from vla_rl.sft import sft
from vla_rl.types import LIBERO_ACTIONS, Observation

SMALL = {"policy_settings": {"width": 16, "horizon": 1}, "batch_size": 16, "device": "cpu"}
PICTURE = np.zeros((16, 16, 3), np.uint8)
PICTURE[:8, :8] = 255


@pytest.fixture(autouse=True)
def no_text_encoder(monkeypatch):
    monkeypatch.setattr(_mini, "embed", lambda encoder, text: torch.ones(4))


def record(root, commands=(1.0, -1.0), length=8, picture=PICTURE, instructions=None):
    """An episode for each command, all in the same scene. Those with a negative one fail."""
    writer = LeRobotWriter(root, LIBERO_ACTIONS, {"tasks": ["libero_object/0"]}, episodes_a_file=1)
    for command, instruction in zip(commands, instructions or ["lift"] * len(commands), strict=True):
        columns = {"observation.state": np.zeros((length, 8), np.float32)}
        columns["action"] = np.zeros((length, 7), np.float32) + np.reshape(command, (-1, 1))
        columns["next.reward"] = (np.arange(length) == length - 1) * float(np.min(command) > 0)
        writer.add(instruction, columns, {"image": np.tile(picture, (length, 1, 1, 1))})
    with np.errstate(invalid="ignore"):
        writer.close()
    return root


def curate(folder, *changes, **header):
    rows = [
        {"name": f"episode_{index:06d}", "length": 8, "keep": True, "weights": None} | change
        for index, change in enumerate(changes)
    ]
    (folder / "curation.json").write_text(json.dumps({"format": 1, "data": "any", "episodes": rows} | header))
    return folder


def command_of(out):
    obs = Observation({"image": PICTURE[None]}, np.zeros((1, 8), np.float32), ["lift"], np.zeros((1, 2), np.int64))
    return load_policy(out / "checkpoint", "cpu").sample(obs, True).actions.mean()


def test_without_curation_failures_are_cloned_and_counted(tmp_path, capsys):
    result = sft(record(tmp_path / "data"), tmp_path / "out", steps=1, **SMALL)
    assert (result["episodes"], result["failures"], result["frames"]) == (2, 1, 16)
    assert "1 of the 2 episodes to clone are marked as failures" in capsys.readouterr().err
    hidden = [path.name for path in (tmp_path / "out").iterdir() if path.name.startswith((".", "tmp"))]
    assert hidden == [".settings.json"]


def test_a_dropped_episode_has_no_effect(tmp_path):
    curation = curate(tmp_path, {}, {"keep": False})
    assert sft(record(tmp_path / "both"), tmp_path / "a", curation=curation, steps=3, **SMALL)["dropped"] == 1
    sft(record(tmp_path / "other", [1.0, -5.0]), tmp_path / "b", curation=curation, steps=3, **SMALL)
    states = (load_policy(tmp_path / out / "checkpoint", "cpu").state_dict() for out in "ab")
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_policy_follows_the_steps_that_have_weight(tmp_path, sign):
    commands = np.tile([1.0, -1.0], 4)
    curation = curate(tmp_path, {"weights": (3.0 * (commands == sign)).tolist()}) / "curation.json"
    sft(
        record(tmp_path / "data", [commands]),
        tmp_path / "out",
        curation=curation,
        steps=40,
        learning_rate=0.01,
        **SMALL,
    )
    assert command_of(tmp_path / "out") == pytest.approx(sign, abs=0.25)


@pytest.mark.parametrize(
    ("changes", "header", "message"),
    [
        ([{}], {}, "other data: only one of the two has episode_000001"),
        ([{}, {"length": 9, "keep": False}], {}, "other data: episode_000001 has 8 frames, not 9"),
        ([{}, {"weights": [1]}], {}, "other data"),
        ([{}, {}], {"format": 2}, "newer"),
        ([{"keep": False}, {"weights": [0] * 8}], {}, "keeps nothing"),
        ([{}, {"weights": [-1] * 8}], {}, "at least 0"),
        ([{}, {"keep": "no"}], {}, "true or false"),
        ([], {"episodes": None}, "damaged"),
    ],
)
def test_a_curation_that_does_not_fit_is_refused(tmp_path, changes, header, message):
    with pytest.raises(UserError, match=message):
        sft(record(tmp_path / "data"), tmp_path / "out", curation=curate(tmp_path, *changes, **header))


def test_unusable_episodes_are_skipped_and_listed(tmp_path):
    data = record(tmp_path / "data", [1.0] * 4, instructions=["lift", " ", "lift", "lift"])
    next(data.glob("videos/*/*/file-000.mp4")).write_bytes(b"cut")
    next(data.glob("data/*/file-003.parquet")).unlink()
    sft(data, tmp_path / "out", steps=1, **SMALL)
    result = json.loads((tmp_path / "out/result.json").read_text())
    causes = {row["name"][-1]: row["cause"] for row in result["unusable"]}
    assert result["frames"] == 8 and list(causes) == ["0", "1", "3"] and "no instruction" in causes["1"]


def test_foreign_data_need_their_conventions_declared(tmp_path, refusal):
    data = record(tmp_path / "data", picture=PICTURE.repeat(2, 1))
    (data / "meta/vla_rl.json").unlink()
    words = ["sft", f"data={data}", "steps=1"]
    for number, (word, message) in enumerate(
        [
            ("actions=libero", "Declare both"),
            ("orientation=mirrored", "Set image_size"),
            ("cameras={agentview:image}", "32x16"),
        ]
    ):
        words.append(word)
        assert message in refusal(*words, f"out={tmp_path / str(number)}")
    assert main([*words, "image_size=16", f"out={tmp_path / 'out'}"]) == 0
    policy = load_policy(tmp_path / "out/checkpoint", "cpu")
    assert (policy.cameras, policy.image_size, policy.action_spec) == (("agentview",), 16, LIBERO_ACTIONS)


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [("mirrored", np.fliplr(PICTURE)), ("upside_down", np.flipud(PICTURE)), ("rotated", np.rot90(PICTURE, 2))],
)
def test_frames_are_put_upright(tmp_path, orientation, stored):
    episodes = read_episodes(record(tmp_path / "data", picture=stored))
    with _frames.decoded(episodes, find_layout(episodes, orientation=orientation), {}, tmp_path) as frames:
        np.testing.assert_allclose(frames.images["image"][np.array([15])][0], PICTURE, atol=20)


def test_another_robot_is_cloned_with_the_actions_declared(tmp_path, data_dir):
    actions = {"space": "joints", "size": 44, "rate_hz": 20, "rotation": "none", "gripper_closed": 1, "scale": []}
    keys = {"orientation": "upright", "image_size": 16, "steps": 1} | SMALL
    with pytest.raises(UserError, match="actions of 44 numbers, not 7"):
        sft(data_dir / "lerobot-v2", tmp_path, actions="libero", **keys)
    assert sft(data_dir / "lerobot-v2", tmp_path, actions=actions, **keys)["frames"] == 2096


def test_a_libero_file_needs_no_declaration(tmp_path, data_dir):
    layout = find_layout(read_episodes(data_dir / "libero-teleop/1722083401_demo.hdf5"), image_size=32)
    assert (list(layout.cameras), layout.state_size, layout.action_spec) == (["agentview", "wrist"], 8, LIBERO_ACTIONS)


def test_videos_are_refused_for_having_no_actions(tmp_path):
    with pytest.raises(UserError, match="has no actions"):
        sft(record(tmp_path / "data") / "videos", tmp_path / "out")


def test_a_disk_without_room_is_refused_before_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match="Lower image_size"):
        sft(record(tmp_path / "data"), tmp_path / "out")


def test_memory_does_not_follow_the_number_of_images(tmp_path):
    episodes = read_episodes(record(tmp_path / "data", [1.0] * 24, 20))
    layout, peaks = find_layout(episodes, image_size=128), []
    for count in (3, 24):
        tracemalloc.start()
        with _frames.decoded(episodes[:count], layout, {}, tmp_path) as frames:
            frames.images["image"][np.arange(8)]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_cloned_chunk_ends_with_its_episode_or_at_a_push():
    targets = chunk_targets(np.array([0, 0, 0, 0, 1, 1]), np.array([0, 1, 0, 0, 0, 0], bool), horizon=3)
    assert targets.counted.sum(1).tolist() == [2, 1, 2, 1, 2, 1]


@pytest.mark.parametrize(
    "keys", [{"cameras": 3}, {"cameras": [3]}, {"cameras": []}, {"learning_rate": False}, {"trackers": True}]
)
def test_a_value_of_the_wrong_type_is_named(tmp_path, keys):
    with pytest.raises(UserError, match=f"^{next(iter(keys))} must"):
        sft(record(tmp_path / "data"), tmp_path / "out", **keys)


@pytest.mark.parametrize("steps", [1, 20])  # one step ends before any loss can show it
def test_a_diverged_run_saves_no_policy(tmp_path, steps):
    with pytest.raises(UserError, match=r"diverged.*ower learning_rate"):
        sft(record(tmp_path / "data"), tmp_path / "out", steps=steps, learning_rate=1e30, **SMALL)
    assert not (tmp_path / "out/checkpoint").exists()


def limit_passes(monkeypatch, most, error=torch.OutOfMemoryError):
    """Make passes of more than `most` frames fail, after their forward half. Return the sizes of all passes."""
    sizes, loss_on_inputs = [], Mini.loss_on_inputs

    def limited(policy, inputs, actions, during_rl):
        sizes.append(len(actions))
        loss = loss_on_inputs(policy, inputs, actions, during_rl)
        if len(actions) > most(len(sizes)):
            raise error
        return loss

    monkeypatch.setattr(Mini, "loss_on_inputs", limited)
    return sizes


def test_ctrl_c_keeps_what_was_learned(tmp_path, monkeypatch):
    limit_passes(monkeypatch, lambda passes: 16 if passes < 3 else 0, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        sft(record(tmp_path / "data"), tmp_path / "out", **SMALL)
    assert np.isfinite(command_of(tmp_path / "out"))


def test_running_out_of_memory_lowers_the_microbatch_and_changes_nothing_else(tmp_path, monkeypatch):
    data = record(tmp_path / "data")
    whole = sft(data, tmp_path / "whole", steps=4, **SMALL)
    sizes = limit_passes(monkeypatch, lambda passes: 16 if passes < 2 else 8 if passes < 4 else 4)
    assert sft(data, tmp_path / "parts", steps=4, **SMALL)["loss"] == pytest.approx(whole["loss"], rel=1e-5)
    assert sizes == [16, 16, 8, 8] + [4] * 12  # the second 8 fails with the first one's gradients in place
    assert command_of(tmp_path / "parts") == pytest.approx(command_of(tmp_path / "whole"), abs=1e-5)
    resources = json.loads((tmp_path / "parts/resources.json").read_text())
    assert (resources["device"], resources["precision"], resources["microbatch_size"]) == ("cpu", "float32", 4)
    assert {"decoding", "preparing frames", "updating", "saving"} <= resources["seconds"].keys()


def test_a_frame_that_cannot_fit_is_named(tmp_path, monkeypatch):
    limit_passes(monkeypatch, lambda passes: 0)
    with pytest.raises(UserError, match="out of memory on a single row"):
        sft(record(tmp_path / "data"), tmp_path / "out", **SMALL)


def test_the_largest_batch_takes_no_more_memory_than_a_moderate_one(tmp_path, monkeypatch):
    data, peaks = record(tmp_path / "data"), []
    limit_passes(monkeypatch, lambda passes: 0, KeyboardInterrupt)  # its first pass shows all that it allocates
    for batch_size in (1024, 65_536):
        tracemalloc.start()
        with pytest.raises(KeyboardInterrupt):
            sft(data, tmp_path / str(batch_size), **SMALL | {"batch_size": batch_size})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


def test_each_frame_is_cloned_with_its_own_task(tmp_path, monkeypatch):
    data = record(tmp_path / "data", [np.repeat([1.0, -1.0], 4)])
    rows, episodes = data / "data/chunk-000/file-000.parquet", data / "meta/episodes/chunk-000/file-000.parquet"
    pd.read_parquet(rows).assign(task_index=np.repeat([0, 1], 4)).to_parquet(rows)
    pd.read_parquet(episodes).assign(tasks=[["drop", "lift"]]).to_parquet(episodes)
    pd.DataFrame({"task_index": [0, 1]}, pd.Index(["lift", "drop"], name="task")).to_parquet(
        data / "meta/tasks.parquet"
    )
    (episode,) = read_episodes(data)
    assert episode.instruction == "lift" and episode.column("instruction").tolist() == ["lift"] * 4 + ["drop"] * 4

    monkeypatch.setattr(_mini, "embed", lambda encoder, text: torch.eye(4)[int(text == "lift")])
    settings = SMALL | {"policy_settings": {"width": 16, "horizon": 8}}
    sft(data, tmp_path / "out", steps=50, learning_rate=0.01, **settings)
    policy = load_policy(tmp_path / "out")
    obs = Observation(
        {"image": np.stack([PICTURE] * 2)}, np.zeros((2, 8), "f4"), ["lift", "drop"], np.zeros((2, 2), int)
    )
    assert policy.instructions == ("lift", "drop")
    # Only a chunk that ran on into the second task would teach "lift" to end with -1.
    np.testing.assert_allclose(policy.sample(obs, True).actions[:, :4].mean(2), [[1] * 4, [-1] * 4], atol=0.3)
