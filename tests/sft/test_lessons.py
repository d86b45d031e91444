import json
from types import SimpleNamespace

import numpy as np
import pytest

from vla_rl import UserError
from vla_rl.checkpoint import load_policy
from vla_rl.cli import main
from vla_rl.deploy import deploy
from vla_rl.sft._lessons import _Taught
from vla_rl.types import LIBERO_ACTIONS, Observation, Sample


def steady(command):
    def sample(obs, greedy):
        return Sample(np.full((len(obs.state), 4, 7), command, np.float32))

    return SimpleNamespace(action_spec=LIBERO_ACTIONS, cameras=(), sample=sample)


def test_the_teacher_labels_every_step_and_drives_only_a_policy_that_is_stuck():
    taught = _Taught(steady(-1), steady(1))
    commands = []
    for step in range(70):
        keys = np.array([[0, step], [1, step]])
        sample = taught.sample(Observation({}, np.zeros((2, 8)), ["go"] * 2, keys, {"progress": [0, step / 70]}), True)
        assert (sample.trace["wanted"] == 1).all()
        commands.append(sample.actions[:, 0, 0].tolist())
    stuck, advancing = zip(*commands, strict=True)
    assert stuck == (-1,) * 32 + (1,) * 32 + (-1,) * 6 and set(advancing) == {-1}


def test_a_deep_mini_is_cloned_with_a_teacher_and_a_held_out_loss(demos, tmp_path):
    words = [f"data={demos}", "policy.network=deep", "policy.width=32", "steps=12", "held_out=1"]
    assert main(["sft", *words, "teacher=scripted", "teacher_episodes=1", f"out={tmp_path}"]) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert result["held_out"] == 1 and result["held_out_loss"] > 0 and last["solved_alone"] == 0
    assert load_policy(tmp_path).config["network"] == "deep"


@pytest.fixture(scope="module")
def teacher(demos, tmp_path_factory):
    out = tmp_path_factory.mktemp("teacher")
    small = ["policy.network=privileged", "policy.width=128", "policy.horizon=4", "learning_rate=3e-3"]
    assert main(["sft", f"data={demos}", *small, "steps=800", f"out={out}"]) == 0
    return out


def test_a_teacher_cloned_from_the_true_state_follows_a_basket_that_its_data_never_moved(teacher, tmp_path):
    moved = ["env.shift={basket_1:[0.1,0]}", "env.max_steps=200"]
    assert main(["eval", f"policy={teacher}", *moved, "episodes=4", f"out={tmp_path}"]) == 0
    assert json.loads((tmp_path / "result.json").read_text())["successes"] >= 3


def test_the_student_of_that_teacher_reads_only_its_cameras(demos, teacher, tmp_path):
    lessons = [f"teacher={teacher}", "teacher_episodes=1"]
    assert main(["sft", f"data={demos}", "policy.width=32", "steps=12", *lessons, f"out={tmp_path}"]) == 0
    student = load_policy(tmp_path)
    assert load_policy(teacher).cameras == () and student.cameras == ("agentview", "wrist")
    assert not student.needs_simulator


def test_that_teacher_is_refused_where_there_is_no_true_state(teacher, tmp_path):
    policy = load_policy(teacher)
    with pytest.raises(UserError, match="no arm has"):
        deploy(policy, "franka", tmp_path / "run")
    with pytest.raises(UserError, match="reads LIBERO's true state"):
        policy.sample(Observation({}, np.zeros((1, 8)), ["go"], np.zeros((1, 2), np.int64)), True)
