import json
from contextlib import closing

import gymnasium
import numpy as np
import pytest

from vla_rl.cli import main
from vla_rl.sim.gym import GymEnv

pytestmark = pytest.mark.usefixtures("current_tier")
CUBE = ["env=maniskill", "env.tasks=PickCube-v1", "env.num_envs=2", "env.max_steps=6", "episodes=2"]


def test_states_and_rewards_are_maniskills_own():
    actions = np.random.default_rng(0).uniform(-1, 1, (5, 7)).astype(np.float32)
    with closing(GymEnv(1, "PickCube-v1", simulator="maniskill", state="agent/qpos")) as env:
        env.reset(options={"placement": 2})
        obs, reward, *_ = env.step(actions[None])
        assert (env.step_limits, env.action_spec.rate_hz) == ([50], 20)
    settings = {"control_mode": "pd_ee_delta_pose", "obs_mode": "state_dict", "render_backend": "cpu"}
    with closing(gymnasium.make("PickCube-v1", **settings)) as own:
        own.reset(seed=8)
        steps = [own.step(action) for action in actions]
    np.testing.assert_allclose(obs["state"], steps[-1][0]["agent"]["qpos"], atol=1e-6)
    assert reward[0] == pytest.approx(sum(step[1].item() for step in steps))


def test_grpo_trains_on_pick_cube_from_pixels_and_eval_scores_it(tmp_path):
    words = ["policy=mini", "reward=env", "algorithm.groups=1", "algorithm.group_size=2", "iterations=1"]
    assert main(["train", *CUBE, *words, "validation_episodes=1", "env.image_size=32", f"out={tmp_path / 'rl'}"]) == 0
    assert main(["eval", *CUBE, f"policy={tmp_path / 'rl'}", f"out={tmp_path / 'eval'}"]) == 0
    result = json.loads((tmp_path / "eval/result.json").read_text())
    assert (result["episodes"], result["protocol"]["engine"]) == (2, "maniskill")
