"""What an evaluation stores, and what can be done with it later."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from vla_rl.cli import main
from vla_rl.data import read_episodes
from vla_rl.evaluate import compare_results, evaluate
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.expert import MistakenExpert, ScriptedExpert

RELEASED = Path(__file__).parents[1] / "released" / "stored" / "scored"
TASKS = ["libero_object/0", "libero_goal/1"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The expert, and one that drops what it carries and knows only the first task."""
    folder = tmp_path_factory.mktemp("stored")
    make_env = partial(LiberoEnv, num_envs=2, tasks=TASKS, cameras=[], max_steps=160)
    clumsy = MistakenExpert("drop")
    clumsy.trained_on = {"tasks": TASKS[:1]}
    evaluate(ScriptedExpert(), make_env, folder / "good", episodes=2)
    evaluate(clumsy, make_env, folder / "clumsy", episodes=2, labels={"policy": "a|b <i>"})
    return folder


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


def test_a_result_has_suites_stages_and_a_film_for_each_failing_task(runs):
    good, clumsy = result_in(runs / "good"), result_in(runs / "clumsy")
    assert {suite: score["successes"] for suite, score in good["suites"].items()} == {
        "libero_object": 2,
        "libero_goal": 2,
    }
    assert good["failed_at"] == {} and clumsy["failed_at"] == {"carry": 4}
    assert clumsy["unseen_tasks"] == ["libero_goal/1"]
    report = (runs / "clumsy/report.html").read_text()
    assert report.count("<video") == 2 and "Episode 0 of libero_goal/1 fails at the stage &#x27;carry&#x27;" in report
    header, _, row = (runs / "clumsy/table.md").read_text().splitlines()[:3]
    assert header == "| Policy | Object | Goal | All | Episodes |"
    assert row.startswith(r"| a\|b \<i\> | 0.0 (0.0 to 65.8), on 1 of 10 tasks |")


def test_stored_actions_repeat_their_episode(runs, tmp_path, refusal):
    words = ["replay", "image_size=32", f"result={runs / 'good'}"]
    assert main([*words, "task=libero_goal/1", "episode=1", f"out={tmp_path / 'a'}"]) == 0
    replayed = result_in(tmp_path / "a")
    steps = json.loads((runs / "good/metrics.jsonl").read_text().splitlines()[3])["steps"]
    assert replayed["success"] and replayed["as_stored"] and replayed["steps"] == steps
    assert read_episodes(tmp_path / "a/episode.mp4")[0].length == steps + 1

    out = f"out={tmp_path / 'b'}"
    assert "episodes 0 to 1" in refusal(*words, "episode=2", out)
    assert "It has libero_object/0, libero_goal/1" in refusal(*words, "task=libero_10/0", out)
    assert "has no actions.npz" in refusal("replay", f"result={RELEASED}", out)
    shutil.copytree(runs / "good", tmp_path / "torn")
    (tmp_path / "torn/actions.npz").write_bytes(b"PK")
    assert "damaged" in refusal("replay", f"result={tmp_path / 'torn'}", out)


def test_results_are_paired_without_playing(runs, tmp_path):
    assert main(["compare", f"results={runs / 'clumsy'},{runs / 'good'}", f"out={tmp_path}"]) == 0
    compared = result_in(tmp_path)
    pair = compared["results"][str(runs / "good")]["paired"]
    assert (pair["wins"], pair["losses"], pair["episodes"]) == (4, 0, 4) and np.isclose(pair["p_value"], 2 / 2**4)
    assert compared["warnings"] == []


@pytest.mark.parametrize(
    ("key", "value", "pairs"),
    [("protocol", "lerobot", False), ("starts", "reserved", False), ("tier", "current", True)],
)
def test_other_conditions_are_named(runs, tmp_path, key, value, pairs):
    other = result_in(runs / "good")
    other["protocol"][key] = value
    (tmp_path / "other.json").write_text(json.dumps(other))
    compared = compare_results([runs / "good", tmp_path / "other.json"], tmp_path / "out")
    (warning,) = compared["warnings"]
    assert f"{key}: {value} and" in warning and warning in (tmp_path / "out/report.html").read_text()
    assert bool(compared["results"][str(tmp_path / "other.json")]["paired"]) == pairs


def test_a_released_result_is_compared_and_other_folders_are_refused(runs, tmp_path, refusal):
    compared = compare_results([runs / "good", RELEASED], tmp_path / "out")
    assert any("step limits: 16 and 160" in warning for warning in compared["warnings"])
    out = f"out={tmp_path / 'none'}"
    assert "two or more" in refusal("compare", f"results={runs / 'good'}", out)
    assert "not a result of `vla-rl eval`" in refusal("compare", f"results={runs / 'good'},{tmp_path / 'out'}", out)
    assert "has no result.json" in refusal("compare", f"results={runs / 'good'},{runs}", out)
