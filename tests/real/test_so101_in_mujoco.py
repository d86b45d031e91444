"""The commands of docs/so101.md, from a terminal, on an SO-101 in MuJoCo. It needs .venv-lerobot, and EGL."""

import os

import pytest

from vla_rl import checkpoint
from vla_rl._benchmarks._stages import stage
from vla_rl.sft import sft

if os.environ.get("VLA_RL_TEST_LEROBOT") != "required":
    pytest.importorskip("lerobot")


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    out = tmp_path_factory.mktemp("so101") / "demos"
    assert stage(out, "so101", "policy=operator", "episodes=1", "max_steps=600")["successes"] == 1
    return out


def test_lerobot_opens_what_the_leader_recorded(demos):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    (info,) = demos.glob("**/meta/info.json")
    data = LeRobotDataset("local/demos", root=info.parents[1], video_backend="pyav")
    last = data[len(data) - 1]
    assert (data.fps, last["task"]) == (30, "put the cube on the mat")
    assert last["observation.state"][0] == pytest.approx(-22.3, abs=3)  # degrees of pan: towards the mat
    red, green, _ = data[0]["observation.images.front"]
    assert (red > green + 0.3).sum() > 10, "the red cube is seen"


def test_a_smolvla_is_tuned_deployed_and_improved(demos, tmp_path):
    from vla_rl._gpu_check.lerobot_models import write_checkpoint

    sft(demos, tmp_path / "tuned", policy=write_checkpoint(tmp_path, "smolvla", full=False), steps=2, batch_size=2)
    learning = ["algorithm=off_policy", "algorithm.episodes=2", "algorithm.warmup=2", "episodes=2", "max_steps=8"]
    result = stage(tmp_path / "rl", "so101", f"policy={tmp_path / 'tuned'}", f"demos={demos}", *learning)
    assert (result["stopped"], result["learned_from"]) == (0, 2)
    assert checkpoint.load_policy(tmp_path / "rl").editor.scaler.is_fitted
