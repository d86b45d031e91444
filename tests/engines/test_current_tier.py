"""The CPU engine on the current MuJoCo, against the exact tier in its own Python."""

import json
from contextlib import closing

import mujoco
import numpy as np
import pytest

from vla_rl import UserError
from vla_rl.cli import main
from vla_rl.sim._scenes.bundle import load_bundles
from vla_rl.sim._worker import Worker
from vla_rl.sim.tasks import resolve_tasks

pytestmark = pytest.mark.usefixtures("current_tier")


@pytest.mark.parametrize("task", ["libero_spatial/5", "libero_goal/0", "libero_10/2"])
def test_motion_stays_close_to_the_exact_tiers(task, make_env):
    with closing(Worker("vla_rl._benchmarks._warp_parity:Reference")) as reference:
        exact = reference.call("play", task, 0, 32)
    env = make_env(task)
    env.reset(options={"start": 0})
    qpos = env.step(exact.actions[None])[4]["sim_state"][0][1 : 1 + len(exact.qpos)]
    assert np.abs(qpos - exact.qpos).max() < 2e-3


def test_fixtures_are_drawn_where_each_start_puts_them(make_env):
    env = make_env("libero_goal/0", 1, ("agentview", "wrist"), image_size=64)
    with closing(Worker("vla_rl._benchmarks._warp_parity:Reference")) as reference:
        for start in (0, 1):
            (_, exact), *_ = reference.call("play", "libero_goal/0", start, 64).frames
            obs, _ = env.reset(options={"start": start})
            assert np.abs(np.r_[obs["agentview"], obs["wrist"]].astype(int) - exact).mean() < 0.05


def test_the_expert_succeeds_and_the_result_records_its_tier(tmp_path):
    assert main(["eval", "policy=scripted", "env.tasks=libero_spatial/5", "episodes=3", f"out={tmp_path}"]) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["successes"], result["protocol"]["tier"]) == (3, "current")
    assert result["versions"]["mujoco"] == mujoco.__version__


def test_a_missing_scene_with_no_python_to_build_it_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("VLA_RL_EXACT_PYTHON", str(tmp_path / "python"))
    monkeypatch.setenv("VLA_RL_CACHE", str(tmp_path))
    with pytest.raises(UserError, match="scripts/setup-warp"):
        load_bundles(resolve_tasks("libero_90/7"))
