"""The two trained models that come with the package."""

import json

import pytest

from vla_rl._nn import shipped
from vla_rl.checkpoint import load_policy
from vla_rl.cli import main


def run(out, *words):
    assert main([*words, f"out={out}"]) == 0
    return json.loads((out / "result.json").read_text())


@pytest.mark.parametrize("name", [shipped.POLICY, shipped.PROGRESS_MODEL])
def test_each_is_small_and_has_a_card(name):
    folder = shipped.folder(name)
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 10_000_000
    assert "scripts/reproduce" in (folder / "README.md").read_text()


def test_the_policy_solves_tasks_from_one_scene_by_their_words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mini-libero").mkdir()
    assert sum(weight.numel() for weight in load_policy("mini-libero").parameters()) <= 2_000_000
    result = run(tmp_path / "eval", "eval", "policy=mini-libero", "env.tasks=libero_goal/1,libero_goal/7", "episodes=2")
    assert result["successes"] == 4 and result["protocol"]["libero_score"] and not result["unseen_tasks"]


def test_the_progress_model_follows_the_truth_with_no_fitting(tmp_path):
    filmed = ["env.tasks=libero_object/0", "env.cameras=[agentview]", "env.image_size=128", "seed=7"]
    run(tmp_path / "videos", "demos", *filmed, "episodes=2", "mistakes=2")
    words = ["progress", "bench", f"data={tmp_path / 'videos'}", "model=libero,truth,constant", "sampling=even"]
    libero, truth, constant = run(tmp_path / "bench", *words)["models"].values()
    assert libero["truth_correlation"]["value"] > 0.85 and libero["auroc"]["value"] == 1
    assert libero["accuracy"]["value"] >= 0.75
    for key in ("truth_correlation", "kendall_tau"):
        assert (truth[key]["value"], constant[key]["value"]) == pytest.approx((1, 0))
