import json
from types import SimpleNamespace

import numpy as np

from vla_rl.checkpoint import load_policy
from vla_rl.cli import main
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
