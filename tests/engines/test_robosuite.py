import json
import sys
from contextlib import closing

import numpy as np

from vla_rl.cli import main
from vla_rl.sim.gym import GymEnv

LIFT = ["env=robosuite", "env.tasks=Lift", "env.max_steps=6", "episodes=1"]


def test_a_scripted_grasp_lifts_the_cube():
    with closing(GymEnv(1, "Lift", simulator="robosuite", state=["arm", "cube_pos"], max_steps=80)) as env:
        obs, _ = env.reset(options={"placement": 3})
        for step in range(80):
            way = np.zeros(3) if step >= 40 else obs["state"][0, 8:] - obs["state"][0, :3]
            action = np.r_[10 * way + [0, 0, step >= 50], 0, 0, 0, 1 if step >= 40 else -1]
            obs, _, terminated, _, info = env.step(action[None])
    assert terminated[0] and info["success"][0] and obs["state"][0, 10] > 0.84  # 4 cm above its table
    assert "robosuite" not in sys.modules


def test_grpo_trains_on_lift_from_pixels_and_eval_scores_it(opengl, tmp_path):
    words = ["policy=mini", "reward=env", "algorithm.groups=1", "algorithm.group_size=2", "iterations=1"]
    words.append("env.num_envs=2")
    assert main(["train", *LIFT, *words, "validation_episodes=1", "env.image_size=32", f"out={tmp_path / 'rl'}"]) == 0
    assert main(["eval", *LIFT, "env.num_envs=1", f"policy={tmp_path / 'rl'}", f"out={tmp_path / 'eval'}"]) == 0
    result = json.loads((tmp_path / "eval/result.json").read_text())
    assert (result["episodes"], result["protocol"]["engine"]) == (1, "robosuite")
    assert "<video" in (tmp_path / "eval/report.html").read_text()
