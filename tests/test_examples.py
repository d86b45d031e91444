"""Each example, run as a program."""

import json
import re
import runpy
import sys
from pathlib import Path

import gymnasium
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(name, result="result.json"):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "out")])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return json.loads((tmp_path / "out" / result).read_text())

    return run


def last_metrics(folder):
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_is_short_imports_only_public_names_and_is_run_here(path):
    text = path.read_text()
    assert len(text.splitlines()) < 100
    for module, names in re.findall(r"^from (vla_rl\.\S+) import (.+)$", text, re.MULTILINE):
        assert set(names.split(", ")) <= set(__import__(module, fromlist=["__all__"]).__all__)
    assert f'run("{path.name}"' in Path(__file__).read_text()


def test_own_policy(run, tmp_path):
    assert run("own_policy.py", "scores/result.json")["episodes"] == 1
    metrics = last_metrics(tmp_path / "out" / "rl")
    assert metrics["updates"] > 0
    assert metrics["ratio_gap"] < 1e-3


def test_own_reward(run, tmp_path):
    assert run("own_reward.py")["training_episodes"] == 8
    assert last_metrics(tmp_path / "out")["unscored"] == 0


def test_own_algorithm(run, tmp_path):
    assert run("own_algorithm.py")["training_episodes"] == 8
    assert last_metrics(tmp_path / "out")["signal"] > 0


def test_own_progress_model(run):
    episodes = run("own_progress_model.py", "scores/result.json")["episodes"]
    assert min(episode["voc"] for episode in episodes) > 0.8


def test_own_environment(run, monkeypatch):
    monkeypatch.setattr(gymnasium.envs.registration, "registry", dict(gymnasium.registry))
    result = run("own_environment.py")
    assert result["before"]["rate"] < 0.3
    assert result["after"]["rate"] > 0.7


def test_own_robot(run, real_time):
    assert run("own_robot.py", "run/result.json")["successes"] == 1
