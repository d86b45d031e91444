"""`model=libero` as it comes with the package, and how it is made."""

import shutil
from contextlib import closing

import numpy as np
import pytest

from vla_rl import Unusable, UserError
from vla_rl.assess import audit, score
from vla_rl.progress import LiberoProgress, even_frames, fit_libero
from vla_rl.progress._libero import networks
from vla_rl.progress._libero.training import fitting
from vla_rl.rollout import collect
from vla_rl.sim._scenes.assets import package_dir
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.types import Clip, EpisodeSpec


@pytest.fixture(scope="module")
def model():
    return LiberoProgress()


def filmed(task, size=224, **changes):
    with closing(LiberoEnv(tasks=[task], cameras=["agentview"], image_size=size, **changes)) as env:
        (episode,) = collect(env, ScriptedExpert(), [EpisodeSpec(0, 0, placement=0)], keep_images=True)
    assert episode.success
    frames = even_frames(len(episode.progress), 32)
    return Clip({"agentview": episode.images["agentview"][frames]}, truth=episode.progress[frames]), episode.instruction


def is_done(model, clip, instruction):
    return model.success(clip, instruction, model.progress(clip, instruction)) > 0.5


@pytest.mark.parametrize(
    ("task", "wrong"),
    [
        ("libero_goal/1", "put the bowl on the plate"),
        ("libero_goal/1", "put the cream cheese on the stove"),
        ("libero_spatial/5", "pick up the black bowl on the stove and place it on the plate"),
        ("libero_10/3", "put the wine bottle in the bottom drawer of the cabinet and close it"),
    ],
)
def test_a_task_is_followed_and_called_done_under_its_own_instruction_only(model, task, wrong):
    clip, instruction = filmed(task)
    curve = model.progress(clip, instruction)
    assert curve[0] == 0 and np.abs(curve - clip.truth).mean() < 0.12
    assert is_done(model, clip, instruction) and model.doubt(clip, instruction) is None
    assert not is_done(model, clip, wrong)
    assert not is_done(model, clip.take(np.arange(16)), instruction)
    assert model.progress(clip.take(np.arange(32)[::-1]), instruction)[-1] < -0.5


def test_a_goal_that_no_task_has_is_followed(model, tmp_path):
    task = package_dir("libero") / "libero/bddl_files/libero_goal/put_the_bowl_on_the_plate.bddl"
    text = task.read_text().replace("(On akita_black_bowl_1 plate_1)", "(On cream_cheese_1 plate_1)")
    (tmp_path / "task.bddl").write_text(text)
    clip, _ = filmed(tmp_path / "task.bddl")
    assert np.corrcoef(model.progress(clip, "put the cream cheese on the plate"), clip.truth)[0, 1] > 0.9
    assert is_done(model, clip, "put the cream cheese on the plate")
    assert not is_done(model, clip, "put the bowl on the plate")


def test_it_follows_a_changed_scene_in_a_policys_small_frames(model):
    clip, instruction = filmed("libero_object/0", size=64, shift={"basket_1": [0.1, 0]})
    assert np.corrcoef(model.progress(clip, instruction), clip.truth)[0, 1] > 0.95


def test_it_says_what_it_cannot_see_or_read(model):
    clip, instruction = filmed("libero_goal/1")
    assert "sees no milk" in model.doubt(clip, "put the milk on the stove")
    assert not model.progress(clip, "put the milk on the stove").any()
    for axes in (1, 2, (1, 2)):
        assert "orientation=" in model.doubt(Clip({"agentview": np.flip(clip.frames, axes)}), instruction)
    with pytest.raises(Unusable, match="cannot read"):
        model.progress(clip, "fold the towel")


def test_weights_of_an_earlier_design_are_refused_with_the_remedy(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(networks, "FORMAT", 1)
        networks.Networks.new(0).save(tmp_path)
    with pytest.raises(UserError, match="earlier design"):
        LiberoProgress(str(tmp_path))


def test_a_real_robots_video_keeps_its_curve_and_gets_a_warning(model, data_dir, tmp_path):
    video = sorted((data_dir / "robometer-clips").glob("*.mp4"))[0]
    (episode,) = score(model, video, tmp_path / "out", instruction="put the bowl on the plate")["episodes"]
    assert len(episode["progress"]) == 32 and "unlike LIBERO" in episode["problem"]


def test_refusing_an_unrelated_instruction_is_no_fault_in_an_audit(model, tmp_path):
    def make_env(**keys):
        return LiberoEnv(tasks=["libero_goal/1"], **keys)

    result = audit(model, tmp_path / "out", make_env=make_env, episodes=1, frames=16)
    assert result["checks"]["usable_answers"]["value"] == 1


def test_only_the_second_round_sees_the_tasks_left_out_and_a_stopped_one_ends_alike(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "_DETECTOR_STEPS", (1, 1))
    monkeypatch.setattr(fitting, "_READER_STEPS", (4, 4))
    first, second = tmp_path / "first", tmp_path / "second"

    def fit():
        fit_libero(first, second, {"libero_goal/7": 2}, {"libero_goal/1": 1}, seed=0)
        return (second / "libero.safetensors").read_bytes()

    whole = fit()
    assert LiberoProgress(str(first)).instructions == ("turn on the stove",)
    assert LiberoProgress(str(second)).instructions == ("put the bowl on the stove", "turn on the stove")
    (second / "libero.safetensors").unlink()
    shutil.rmtree(second / "films")
    assert fit() == whole
