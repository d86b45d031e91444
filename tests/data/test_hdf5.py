import json
import shutil
import xml.etree.ElementTree as ET
from pathlib import Path

import h5py
import numpy as np
import pytest

from vla_rl._support.errors import Unusable, UserError
from vla_rl.data import read_episodes
from vla_rl.sim._scenes.bundle import load_bundles
from vla_rl.sim._scenes.physics import fixture_bodies
from vla_rl.sim.tasks import resolve_tasks
from vla_rl.types import LIBERO_ACTIONS

WRITTEN = Path(__file__).with_name("written")


def write_demos(path, lag, numbered):
    """The arm is at moment t before action t. Images show their moment, with a red top, and are stored upside down."""
    with h5py.File(path, "w") as file:
        data, steps = file.create_group("data"), np.arange(6.0)[:, None]
        if lag:
            data.attrs["problem_info"] = json.dumps({"language_instruction": "open the drawer"})
        images = np.stack([numbered(moment + lag) for moment in range(6)])
        images[:, 0] = (255, 0, 0)
        for number in (0, 10, 2):
            demo = data.create_group(f"demo_{number}")
            demo["actions"], demo["states"], demo["rewards"] = steps.repeat(7, 1), steps.repeat(20, 1), steps[:, 0] // 5
            demo["obs/agentview_rgb"] = demo["obs/eye_in_hand_rgb"] = images[:, ::-1]
            for name, size in {"joint_states": 7, "ee_pos": 3, "ee_ori": 3, "gripper_states": 2}.items():
                demo[f"obs/{name}"] = (steps + lag).repeat(size, 1)
    return path


@pytest.mark.parametrize("lag", [0, 1])
def test_each_frame_is_upright_and_from_before_its_action(tmp_path, numbered, numbers, lag):
    episodes = read_episodes(write_demos(tmp_path / "KITCHEN_SCENE1_open_the_drawer_demo.hdf5", lag, numbered))
    assert [episode.name for episode in episodes] == ["demo_0", "demo_2", "demo_10"]
    episode, moments = episodes[1], list(range(lag, 6))
    assert (episode.instruction, episode.success, episode.cameras) == ("open the drawer", True, ("agentview", "wrist"))
    frames = episode.frames("wrist", range(episode.length))
    assert (frames[:, 0] == (255, 0, 0)).all()
    assert numbers(frames) == episode.column("gripper").tolist() == moments
    assert episode.column("action")[:, 0].tolist() == episode.column("state")[:, 7].tolist() == moments


def test_a_damaged_file_or_demo_spoils_only_itself(tmp_path, numbered):
    with h5py.File(sound := write_demos(tmp_path / "b.hdf5", 1, numbered), "a") as file:
        del file["data/demo_0/actions"]
    (tmp_path / "a.hdf5").write_bytes(sound.read_bytes()[:5000])
    cut, empty, *others = read_episodes(tmp_path)
    assert [(episode.name, episode.length) for episode in others] == [("b.hdf5/demo_2", 5), ("b.hdf5/demo_10", 5)]
    for episode in (cut, empty):
        with pytest.raises(Unusable, match=episode.name):
            episode.frames("wrist", [0])
    with pytest.raises(UserError, match=r"a\.hdf5 cannot be read"):
        read_episodes(tmp_path / "a.hdf5")


def test_stored_states_are_drawn_as_the_environment_showed_them(tmp_path, make_env):
    (task,) = resolve_tasks("libero_spatial/0")
    env, (bundle,) = make_env(task.name, cameras=["agentview"], image_size=64), load_bundles([task])
    obs, info = env.reset(options={"placement": 1})
    scene = ET.fromstring(bundle.xml)
    for body, pose in zip(fixture_bodies(bundle.meta), info["fixtures"][0], strict=True):
        place = scene.find(f".//body[@name='{bundle.model.body(body).name}']")
        place.attrib |= {"pos": " ".join(map(str, pose[:3])), "quat": " ".join(map(str, pose[3:]))}
    with h5py.File(tmp_path / "raw.hdf5", "w") as file:
        file["data/demo_1/states"], file["data/demo_1/actions"] = info["sim_state"], np.zeros((1, 7))
        file["data"].attrs["bddl_file_name"] = f"/elsewhere/bddl_files/{task.suite}/{task.stem}.bddl"
        file["data/demo_1"].attrs["model_file"] = ET.tostring(scene, encoding="unicode")
    (episode,) = read_episodes(tmp_path / "raw.hdf5")
    assert np.abs(episode.frames("agentview", [0], 64).astype(int) - obs["agentview"]).mean() < 0.1
    np.testing.assert_allclose(episode.column("state"), obs["state"], atol=2e-3)


def test_a_raw_demo_without_its_task_still_gives_actions(tmp_path, data_dir):
    (episode,) = read_episodes(shutil.copy(data_dir / "libero-teleop/1722083401_demo.hdf5", tmp_path))
    assert episode.column("action").shape == (994, 7)
    with pytest.raises(Unusable, match=r"Put test\.bddl beside"):
        episode.frames("agentview", [0])


def test_robomimics_files_read_as_robomimic_reads_them():
    """See written/write.py."""
    theirs = np.load(WRITTEN / "lift.npz")
    episodes = read_episodes(WRITTEN / "lift.hdf5")
    assert [(each.success, each.fps) for each in episodes] == [(True, 20), (False, 20)]
    assert episodes[0].conventions.action_spec == LIBERO_ACTIONS

    def joined(read):
        return np.concatenate([read(episode) for episode in episodes])

    hand = np.hstack([theirs[f"obs/robot0_{part}"] for part in ("eef_pos", "eef_quat", "gripper_qpos")])
    np.testing.assert_allclose(joined(lambda episode: episode.column("state")), hand, rtol=1e-6)
    np.testing.assert_allclose(joined(lambda episode: episode.column("action")), theirs["actions"], rtol=1e-6)
    for camera in ("agentview_image", "robot0_eye_in_hand_image"):
        found = joined(lambda episode, camera=camera: episode.frames(camera, range(4)))
        np.testing.assert_array_equal(found, theirs[f"obs/{camera}"])

    assert [each.name for each in read_episodes({"path": WRITTEN / "lift.hdf5", "split": "valid"})] == ["demo_1"]
    with pytest.raises(UserError, match="Choose from: valid"):
        read_episodes({"path": WRITTEN / "lift.hdf5", "split": "train"})


@pytest.mark.parametrize("compressed", [False, True])
def test_alohas_files_read_as_its_loader_reads_them(tmp_path, compressed):
    """Its recorder pads each JPEG from `cv2.imencode` with zeros, and its loader gives them to `cv2.imdecode`."""
    cv2 = pytest.importorskip("cv2")
    rng = np.random.default_rng(0)
    frames = np.broadcast_to(rng.integers(256, size=(3, 1, 1, 3), dtype=np.uint8), (3, 16, 24, 3))
    stored = frames
    if compressed:
        stored = np.array([np.resize(np.pad(cv2.imencode(".jpg", frame)[1], (0, 999)), 999) for frame in frames])
        frames = [cv2.imdecode(row, 1) for row in stored]
    qpos, actions = rng.normal(size=(2, 3, 14))
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file.update({"action": actions, "observations/qpos": qpos, "observations/images/cam_high": stored})
    (tmp_path / "episode_1.hdf5").write_bytes(b"cut off")
    (tmp_path / "labels.csv").write_text("episode,task,success\nepisode_0,Fold the towel,yes\n")

    episode, broken = read_episodes(tmp_path)
    assert (episode.instruction, episode.success) == ("Fold the towel", True)
    np.testing.assert_allclose(episode.frames("cam_high", range(3)), frames, atol=1)
    np.testing.assert_array_equal([episode.column("state"), episode.column("action")], [qpos, actions])
    with pytest.raises(Unusable, match="episode_1"):
        _ = broken.length
