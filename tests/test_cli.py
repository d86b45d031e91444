import dataclasses
import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from vla_rl import algorithms
from vla_rl._benchmarks import reproduce
from vla_rl._output.report import Report
from vla_rl.cli import _config, main
from vla_rl.cli._commands import COMMANDS
from vla_rl.sim._starts import PERTURBATIONS


def result(out):
    return json.loads((out / "result.json").read_text())


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_an_example_that_parses(command, capsys):
    assert main([*command.split(), "--help"]) == 0
    examples = re.findall(rf"^  vla-rl {command}(.*)$", capsys.readouterr().out, re.MULTILINE)
    assert examples and all(_config.parse(command, shlex.split(line)) for line in examples)


@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_the_configs_have_the_classes_defaults(name):
    config = _config.parse("train", [f"algorithm={name}"])["algorithm"]
    assert config == dataclasses.asdict(getattr(algorithms, name.upper())()) | {"_target_": config["_target_"]}


@settings(max_examples=25)
@given(st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1).map("a{}z".format))
def test_paths_are_taken_literally(path):
    config = _config.parse("sft", [f"data={path}", f"out={path}"])
    assert config["data"] == config["out"] == yaml.safe_load(_config.dump(config))["out"] == path


def test_task_lists_and_shifts(tmp_path):
    odd = tmp_path / "Bob's, [old].bddl"
    odd.touch()

    def env(*words):
        return _config.parse("train", list(words))["env"]

    assert env(f"env.tasks={odd}")["tasks"] == [str(odd)]
    assert env(f"env.tasks=[libero_goal/0, {odd},'libero_10']")["tasks"] == ["libero_goal/0", str(odd), "libero_10"]
    for words in (["env.shift={milk_1:[0,0.1]}"], ["env.shift.milk_1=[0,0.1]"]):
        assert env("recipe=quickstart", *words)["shift"] == {"milk_1": [0, 0.1]}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", "Did you mean train"),
        ("train iteratons=3", "Did you mean iterations"),
        ("train algorithm=gpro", "Did you mean grpo"),
        ("train algorithm.gamma=0.9", "Unknown key 'algorithm.gamma'"),
        ("train --iterations 3", "key=value"),
        ("train env.shift=[0,", "Cannot read env.shift"),
        ("train policy=scripted", "cannot learn"),
        ("train resume=true", "no run to resume"),
        ("eval", "Give policy=PATH"),
        ("eval policy=/no/such/run", "no checkpoint at /no/such/run"),
        ("eval policy=scripted", "Name the tasks"),
        ("eval policy=scripted env.tasks=libero_objects/0", "Did you mean libero_object/0"),
        ("eval policy=scripted env.tasks=libero_object/0 episodes=51", "50 official starts"),
        ("eval policy=scripted env.tasks=libero_object/0 episodes=many", "whole number"),
        ("eval policy=scripted env.tasks=libero_object/0 +env.fps=10", "unexpected keyword argument 'fps'"),
        ("eval policy=scripted env.tasks=libero_object/0 +speed=10", "Unknown key"),
        ("demos env.tasks=libero_object/0 env.max_steps=5 episodes=1", "solved libero_object/0 in 0 of"),
        ("sft data=/no/such/data", "no data set"),
    ],
)
def test_a_refusal_is_short_and_leaves_nothing(refusal, tmp_path, words, message):
    assert message in refusal(*words.split(), f"out={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()


def test_an_existing_run_is_never_overwritten(demos, refusal):
    before = {path: path.stat().st_mtime_ns for path in demos.rglob("*")}
    assert "not empty" in refusal("demos", "env.tasks=libero_object/0", f"out={demos}")
    assert reproduce.main(["quickstart", f"out={demos}"]) == 2
    assert {path: path.stat().st_mtime_ns for path in demos.rglob("*")} == before


def test_eval_compares_two_policies_on_the_same_starts(cloned, tmp_path):
    words = ["policy=scripted", f"compare={cloned}", "env.tasks=[libero_object/0,libero_goal/0]", "episodes=2"]
    assert main(["eval", *words, f"out={tmp_path}"]) == 0
    found = result(tmp_path)
    assert (found["successes"], found["episodes"], found["versions"]["mujoco"]) == (4, 4, "3.3.2")
    assert found["tasks"]["libero_goal/0"]["interval"] == pytest.approx([0.3424, 1], abs=1e-4)
    assert found["compared"]["paired"]["wins"] == 4 - found["compared"]["successes"] >= 2
    protocol = found["protocol"]
    assert protocol["libero_score"] and protocol["executed_horizon"] == 1
    assert protocol["step_limits"] == {"libero_object/0": 280, "libero_goal/0": 300}
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["env"]["image_size"] == 32


def test_the_robustness_table(tmp_path):
    assert (
        main(
            ["eval", "policy=scripted", "env.tasks=libero_object/0", "episodes=1", "robustness=true", f"out={tmp_path}"]
        )
        == 0
    )
    table = result(tmp_path)["robustness"]
    assert tuple(table) == PERTURBATIONS and table["lighting"]["successes"] == 1  # the expert has no eyes


def test_users_text_stays_text_in_a_report(tmp_path):
    text = '<script>alert("$body")</script>'
    report = Report(text)
    report.heading(text)
    report.paragraph(text)
    report.table([text], [[text]])
    report.details(text, {text: text})
    report.write(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and page.count("&lt;script&gt;") == 9


def test_doctor_names_what_is_broken_and_the_remedy(tmp_path, monkeypatch, capsys):
    from vla_rl.cli import _doctor

    monkeypatch.setattr(
        _doctor, "_CHECKS", {name: entry for name, entry in _doctor._CHECKS.items() if "official" not in name}
    )
    assert (
        main(["doctor", f"out={tmp_path / 'well'}"]) == 0 and result(tmp_path / "well")["checks"]["simulator"]["works"]
    )
    monkeypatch.setattr("mujoco.__version__", "3.4.0")
    assert main(["doctor"]) == 1
    assert re.search(r"BROKEN +packages: .*pip install mujoco==3\.3\.2", capsys.readouterr().out)


def test_the_docs_name_only_commands_that_parse():
    root = Path(__file__).parents[1]
    pages = "\n".join(path.read_text() for path in [root / "README.md", *root.glob("docs/*.md")])
    lines = re.findall(r"^vla-rl ((?:progress )?\w+)([^#\n]*)", pages.replace("\\\n", ""), re.MULTILINE)
    assert len(lines) > 10
    for command, words in lines:
        assert _config.parse(command, shlex.split(words))
