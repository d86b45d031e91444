"""Whole commands, as a user runs them."""

import json
import re

import pytest
import yaml

from vla_rl._benchmarks import reproduce
from vla_rl._output.report import Report
from vla_rl._settings.envs import PERTURBATIONS
from vla_rl.cli import main


def result(out):
    return json.loads((out / "result.json").read_text())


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
        ("eval policy=scripted env.tasks=libero_object/0 +env.fps=10", "Unknown key 'env.fps'"),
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
        _doctor, "CHECKS", {name: entry for name, entry in _doctor.CHECKS.items() if "official" not in name}
    )
    assert (
        main(["doctor", f"out={tmp_path / 'well'}"]) == 0 and result(tmp_path / "well")["checks"]["simulator"]["works"]
    )
    monkeypatch.setattr("mujoco.__version__", "3.4.0")
    assert main(["doctor"]) == 1
    assert re.search(r"BROKEN +packages: .*pip install mujoco==3\.3\.2", capsys.readouterr().out)


def test_doctor_names_a_driver_that_is_too_old(monkeypatch, capsys):
    from vla_rl._nn import devices
    from vla_rl.cli import _doctor

    monkeypatch.setattr(_doctor, "CHECKS", {"GPU": _doctor.CHECKS["GPU"]})
    monkeypatch.setattr(devices, "gpu_problem", devices.gpu_problem.__wrapped__)
    monkeypatch.setattr(devices, "_ask_nvidia_smi", lambda: "NVIDIA A100, 535.104.05")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert main(["doctor"]) == 0
    assert re.search(r"GPU: .*A100 has NVIDIA driver 535.* needs 580.*Update the driver", capsys.readouterr().out)
