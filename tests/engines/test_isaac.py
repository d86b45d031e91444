"""Isaac cannot run without a GPU. These stand-ins follow the order of events in its own `step` methods."""

import json
import sys
import types
from contextlib import closing, nullcontext

import gymnasium
import numpy as np
import pytest
import torch

from vla_rl.cli import main
from vla_rl.rollout import collect
from vla_rl.sim._adapters import isaac_lab
from vla_rl.sim.gym import GymEnv
from vla_rl.types import EpisodeSpec, Sample


class ManagerBasedRLEnv(gymnasium.Env):
    """A row that ends is reset within that step, before its observation is computed."""

    step_dt, max_episode_length = 0.02, 6
    single_action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, cfg):
        self.cfg, self.num_envs, self.termination_manager = cfg, cfg.scene.num_envs, self
        self.active_terms, self.solved = ["time_out", "success"], torch.zeros(self.num_envs, dtype=bool)

    def get_term(self, name):
        return self.solved

    def reset(self, seed=None, options=None):
        torch.manual_seed(seed)
        self.x, self.time = torch.rand(self.num_envs, 1) / 10, torch.zeros(self.num_envs)
        return {"policy": self.x.clone()}, {}

    def step(self, action):
        self.x, self.time = self.x + action, self.time + 1
        self.solved = self.x[:, 0] > self.cfg.scene.goal
        late, extras = self.time >= self.max_episode_length, {"log": {"reward": 0.5}}
        if (done := self.solved | late).any():
            extras["final_obs"] = {"policy": self.x.clone()}
            self.x[done], self.time[done] = 0, 0
        return {"policy": self.x.clone()}, action[:, 0], self.solved, late, extras


@pytest.fixture
def lab(monkeypatch):
    def parse_env_cfg(name, device, num_envs):
        return types.SimpleNamespace(scene=types.SimpleNamespace(num_envs=num_envs, goal=9), compute_final_obs=False)

    launcher = types.SimpleNamespace(AppLauncher=lambda **arguments: types.SimpleNamespace(app=arguments))
    monkeypatch.setitem(sys.modules, "isaaclab.app", launcher)
    monkeypatch.setitem(sys.modules, "isaaclab_tasks.utils", types.SimpleNamespace(parse_env_cfg=parse_env_cfg))
    monkeypatch.setattr(isaac_lab, "_app", None)
    spec = gymnasium.envs.registration.EnvSpec("Isaac-Line-v0", ManagerBasedRLEnv, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)


VEC_TASK = '''
import types, torch

class Line:
    """Flags are set in one step, and their rows are reset in the next, after its physics."""

    dt, control_freq_inv, num_actions, max_episode_length, sim = 0.01, 2, 1, 7, None
    gym = types.SimpleNamespace(destroy_sim=lambda sim: None)

    def __init__(self, num_envs, **others):
        self.x = torch.zeros(num_envs, 1)
        self.reset_buf, self.progress_buf = torch.ones(num_envs, dtype=int), torch.zeros(num_envs, dtype=int)

    def zero_actions(self):
        return torch.zeros_like(self.x)

    def reset_idx(self, rows):
        self.x[rows], self.reset_buf[rows], self.progress_buf[rows] = torch.rand(len(rows), 1) / 10, 0, 0

    def step(self, actions):
        self.x += actions
        self.progress_buf += 1
        self.reset_idx(self.reset_buf.nonzero().flatten())
        solved, late = self.x[:, 0] > 1, self.progress_buf >= self.max_episode_length - 1
        self.reset_buf[:] = solved | late
        return {"obs": self.x}, actions[:, 0], self.reset_buf, {"time_outs": late, "success": solved, "mean": 0.5}

make = Line
'''


@pytest.fixture
def vec_task(tmp_path, monkeypatch):
    (tmp_path / "isaacgym.py").write_text("import sys; assert 'torch' not in sys.modules")
    (tmp_path / "isaacgymenvs.py").write_text(VEC_TASK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def check_episodes(env):
    class Steady:
        action_spec, cameras = env.action_spec, ()

        def sample(self, obs, greedy):
            return Sample(np.array([0.6, 0.1, 0.4])[obs.keys[:, 0] % 3, None, None])

    episodes = collect(env, Steady(), [EpisodeSpec(0, k, placement=k) for k in range(6)])
    expected = [(True, True, 2), (False, False, 6), (True, True, 3)] * 2
    assert [(episode.success, episode.terminal, len(episode.steps)) for episode in episodes] == expected
    moved = [episode.state[-1, 0] - episode.state[0, 0] for episode in episodes]
    np.testing.assert_allclose(moved, [1.2, 0.6, 1.2] * 2, atol=1e-5)
    assert env.action_spec.rate_hz == 50


def test_isaac_lab(lab):
    with closing(GymEnv(4, "Isaac-Line-v0", simulator="isaac_lab", state="policy", settings={"scene.goal": 1})) as env:
        check_episodes(env)


def test_isaac_lab_3_is_launched_from_the_config_and_takes_wider_actions(lab, monkeypatch):
    launched = []

    def launch_simulation(config, arguments):
        launched.append((config.scene.goal, arguments))
        return nullcontext()

    monkeypatch.setitem(sys.modules, "isaaclab.app", types.SimpleNamespace(launch_simulation=launch_simulation))
    settings = {"simulator": "isaac_lab", "state": "policy", "settings": {"scene.goal": 7}, "action_range": 3}
    with closing(GymEnv(2, "Isaac-Line-v0", **settings)) as env:
        before = env.reset()[0]["state"]
        np.testing.assert_allclose(env.step(np.ones((2, 1)))[0]["state"] - before, 3, atol=1e-6)
    assert launched == [(7, {"device": "cuda:0"})]


def test_isaac_gym(vec_task):
    with closing(GymEnv(4, "Line", simulator="isaac_gym", state="obs", settings={"python": sys.executable})) as env:
        check_episodes(env)


def test_ppo_runs_on_isaac_and_grpo_is_refused(lab, refusal, tmp_path):
    words = ["train", "policy=mini", "env=isaac_lab", "env.tasks=Isaac-Line-v0", "env.num_envs=4", "reward=env"]
    words += ["env.settings.scene.goal=1", "iterations=1", "episodes=4", "validation_episodes=4"]
    assert "its rows start differently from one seed" in refusal(*words, f"out={tmp_path / 'grpo'}")
    assert main([*words, "algorithm=ppo", "algorithm.episodes=8", f"out={tmp_path / 'ppo'}"]) == 0
    assert json.loads((tmp_path / "ppo/result.json").read_text())["training_episodes"] == 8


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["env=isaac_lab"], "Isaac Lab's own Python"),
        (["env=isaac_gym"], "env.settings.python="),
        (["env=isaac_gym", f"env.settings.python={sys.executable}"], "process ended"),
    ],
)
def test_a_missing_isaac_is_named(words, message, refusal, tmp_path):
    assert message in refusal("train", "policy=mini", "env.tasks=Ant", *words, f"out={tmp_path}")
