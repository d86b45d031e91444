"""Users' classes, and sweeps."""

import importlib
import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from vla_rl import UserError
from vla_rl.cli import main
from vla_rl.cli._config import prepare

STEADY = ["eval", "env._target_=my_parts.walk", "policy._target_=my_parts.Steady", "episodes=2"]


def result(out):
    return json.loads(Path(out, "result.json").read_text())


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        ("reward._target_=my_parts.Anything +reward.gain=2 reward.model=vit", {"gain": 2, "model": "vit"}),
        ("reward._target_=my_parts.Scaled +reward.penalty=0.1", {"scale": 1.0, "penalty": 0.1}),
        (
            "reward._target_=my_parts.Anything reward.model=counter",
            {"model": {"_target_": "vla_rl.progress.FrameCounter"}},
        ),
        ("algorithm._target_=my_parts.Grouped algorithm.groups=2", {"groups": 2}),
        ("algorithm._target_=my_parts.Grouped recipe=quickstart", {"groups": 6, "sampling_rounds": 2}),
        ("algorithm._target_=my_parts.Episodic recipe=quickstart", {}),
        ("env._target_=my_parts.walk recipe=quickstart env.rows=2", {"rows": 2}),
        ("policy._target_=my_parts.Net recipe=one_gpu policy.width=3", {"width": 3}),
    ],
)
def test_a_class_gets_the_keys_typed_for_it_and_those_of_a_recipe_that_it_takes(project, words, arguments):
    name, target = words.split()[0].split("._target_=")
    config = prepare("train", ["policy=runs/x", *words.split()])
    assert config["policy_settings" if name == "policy" else name] == {"_target_": target, **arguments}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("reward._target_=my_prats.Distance", "No module named 'my_prats'"),
        ("reward._target_=my_parts.Distanse", "has no attribute 'Distanse'"),
        ("reward._target_=my_parts.ACTIONS", "is no class"),
        ("reward._target_=my_parts.Distance reward.gian=2", "Did you mean reward.gain"),
        ("reward._target_=my_parts.Scaled", "Give reward.penalty="),
    ],
)
def test_a_class_that_cannot_be_built_is_refused(project, words, message):
    with pytest.raises(UserError, match=re.escape(message)):
        prepare("train", ["policy=runs/x", *words.split()])


def test_users_classes_train_resume_and_are_scored(project, refusal, capsys):
    classes = ["env._target_=my_parts.walk", "algorithm._target_=my_parts.Grouped", "reward._target_=my_parts.Distance"]
    classes.append("policy._target_=my_parts.Net")
    keys = "policy.width=3 +reward.gain=2 algorithm.groups=2 algorithm.group_size=2 episodes=1 validation_episodes=1"
    assert main(["train", *classes, *keys.split(), "iterations=2", "out=whole"]) == 0
    assert "Device of the policy: " in capsys.readouterr().err
    assert main(["train", *classes, *keys.split(), "iterations=1", "out=parts"]) == 0

    added = shlex.split(refusal("train", "resume=true", "iterations=2", "out=parts").partition("add: ")[2])
    assert sorted(added) == sorted(classes)
    assert main(["train", "resume=true", "iterations=2", "out=parts", *added]) == 0
    whole, parts = (json.loads(Path(out, "metrics.jsonl").read_text().splitlines()[-1]) for out in ("whole", "parts"))
    assert (whole["step"], whole["return"], whole["kl"]) == (2, parts["return"], parts["kl"])

    scoring = ["eval", "policy=parts", "compare=whole", classes[0], "episodes=1", "out=scored"]
    assert "add policy._target_=my_parts.Net" in refusal(*scoring)
    assert main([*scoring, classes[-1]]) == 0
    assert result("scored")["mean_progress"] == result("parts")["after"]["mean_progress"]


def test_a_users_policy_is_cloned_and_served(project, monkeypatch):
    named = "policy._target_=my_parts.Pupil"
    demos = Path(__file__).parents[1] / "released" / "stored" / "demos"
    assert main(["sft", f"data={demos}", named, "policy.horizon=3", "steps=2", "out=cloned"]) == 0
    served = []
    monkeypatch.setattr(importlib.import_module("vla_rl.serve"), "serve", lambda actor, **_: served.append(actor))
    assert main(["serve", "policy=cloned", named]) == 0
    assert served[0].chunk.shape == (3, 7)
    assert served[0].chunk.any()


def test_a_sweep_runs_each_combination_in_a_folder_of_its_own(project, capsys):
    assert main([*STEADY, "-m", "policy.speed=0.1,0.4", "env.limit=range(1,4,2)", "out=sweep"]) == 0
    jobs = result("sweep")["jobs"]
    assert [job["score"]["successes"] for job in jobs] == [0, 0, 0, 2]  # only 3 steps of 0.4 pass 1
    assert jobs[1]["words"] == ["policy.speed=0.1", "env.limit=3"]
    assert yaml.safe_load(Path("sweep/1/config.yaml").read_text())["env"]["limit"] == 3
    assert "sweep/3  policy.speed=0.4 env.limit=3: 2/2" in capsys.readouterr().err


def test_a_sweep_goes_on_after_a_job_that_fails(project):
    assert main([*STEADY, "--multirun", "env.limit=-1,2", "out=sweep"]) == 2
    first, second = result("sweep")["jobs"]
    assert "max_steps" in first["error"]
    assert second["status"] == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("seed=0,1,-1", "In job 2 (seed=-1): seed must be"),
        ("env.tasks=[libero_goal/0,libero_goal/1],libero_gaol", "In job 1 (env.tasks=libero_gaol): Unknown task"),
        ("compare=scripted,./no/such", "In job 1 (compare=./no/such): There is nothing at"),
        ("env=glob(*) env.engine=cpu", "In job 1 (env=gymnasium): Unknown key"),
        ("seed=range(1000000000000)", "over 1000 jobs"),
        ("temperature=interval(0,1)", "no end of values"),
    ],
)
def test_no_job_of_a_sweep_runs_unless_all_are_valid(project, refusal, words, message):
    assert message in refusal("eval", "-m", "policy=scripted", *words.split(), "out=sweep")
    assert not Path("sweep").exists()
