"""The gymnasium adapter, against a small environment that is also played by hand."""

import json
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vla_rl import UserError
from vla_rl.cli import main
from vla_rl.rollout import collect
from vla_rl.sim._adapters import keys
from vla_rl.sim.gym import GymEnv
from vla_rl.types import RESERVED_PLACEMENTS, TEST_PLACEMENTS, EpisodeSpec, Sample

LIMIT = 9


class Line(gymnasium.Env):
    """Walk to 1 to succeed, or fall at -1. Actions run from -0.2 to 0.4."""

    action_space = spaces.Box(-0.2, 0.4, (1,))
    observation_space = spaces.Dict(
        agent=spaces.Dict(x=spaces.Box(-9, 9, (1,)), time=spaces.Box(0, 99, (1,))),
        pixels=spaces.Box(0, 255, (3, 32, 32), np.uint8),
    )

    def __init__(self, seeded=True, breaks_at=None):
        self.seeded, self.breaks_at, self.resets = seeded, breaks_at, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets += 1
        self.x, self.time = self.np_random.uniform(-0.5, 0.5) if self.seeded else self.resets % 7 / 20, 0
        return self.see(), {}

    def step(self, action):
        assert abs(action[0] - 0.1) < 0.3001
        self.x, self.time = self.x + float(action[0]), self.time + 1
        self.x = np.nan if self.time == self.breaks_at else self.x
        return self.see(), float(action[0]), abs(self.x) > 1, self.time >= LIMIT, {"success": self.x > 1}

    def see(self):
        agent = {"x": np.float32([self.x]), "time": np.float32([self.time])}
        return {"agent": agent, "pixels": np.full((3, 32, 32), 10 * self.time, np.uint8)}


gymnasium.register("Line-v0", Line, max_episode_steps=LIMIT, disable_env_checker=True)


class Steady:
    """Chunks of two equal actions, which the episode's seed chooses."""

    cameras = ()

    def __init__(self, env):
        self.action_spec = env.action_spec

    def sample(self, obs, greedy):
        return Sample(np.tile(np.array([-1, -0.3, 1, 0.2])[obs.keys[:, 0] % 4, None, None], (1, 2, 1)))


def line(rows=3, mode=AutoresetMode.NEXT_STEP, wrap=lambda env: env, settings=None, **options):
    def make(task, count):
        return wrap(SyncVectorEnv([lambda: Line(**settings or {})] * count, autoreset_mode=mode))

    return closing(GymEnv(rows, "line", **{"simulator": make, "state": "agent", "max_steps": 50} | options))


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("tensors", [False, True])
def test_episodes_equal_those_played_by_hand_in_every_autoreset_mode(mode, tensors):
    class Tensors(gymnasium.vector.VectorWrapper):
        def reset(self, **arguments):
            obs, info = self.env.reset(**arguments)
            return to_torch(obs), info

        def step(self, actions):
            assert isinstance(actions, torch.Tensor)
            obs, *outcome, info = self.env.step(actions.numpy())
            if "final_obs" in info:  # a batched simulator gives all rows' at once
                rows = [row or self.env.envs[0].see() for row in info["final_obs"]]
                info["final_obs"] = to_torch(torch.utils.data.default_collate(rows))
            return to_torch(obs), *map(torch.as_tensor, outcome), info

    def to_torch(tree):
        return {k: to_torch(v) for k, v in tree.items()} if isinstance(tree, dict) else torch.as_tensor(tree)

    wrap = Tensors if tensors else lambda env: env
    with line(3, mode, wrap, views={"front": "pixels"}, image_size=16) as env:
        assert isinstance(env.reset()[0]["front"], torch.Tensor) == tensors
        episodes = collect(env, Steady(env), [EpisodeSpec(0, k, placement=k) for k in range(8)], keep_images=True)
    for index, episode in enumerate(episodes):
        own, action, ended = Line(), np.float32([0.1 + 0.3 * episode.actions[0, 0, 0]]), False
        assert own.reset(seed=4 * index)[0]["agent"]["x"] == episode.state[0, 1]
        while not ended:
            _, _, terminated, truncated, info = own.step(action)
            ended = terminated or truncated
        assert (episode.success, episode.terminal, episode.steps.sum()) == (info["success"], terminated, own.time)
        np.testing.assert_allclose(episode.state[-1], [own.time, own.x], atol=1e-5)  # not the next episode's first
        assert (episode.images["front"][-1] == 10 * own.time).all()
        assert episode.rewards.sum() == pytest.approx(own.time * action[0], abs=1e-5)
    assert {(episode.success, episode.terminal) for episode in episodes} == {(1, 1), (0, 1), (0, 0)}


def test_a_state_that_is_not_finite_ends_its_episode_as_a_failure():
    with line(settings={"breaks_at": 2}) as env:
        (episode,) = collect(env, Steady(env), [EpisodeSpec(0, 3, placement=0)])
    assert episode.diverged and not episode.success and np.isfinite(episode.state).all()


def test_training_tuning_and_test_placements_never_share_a_seed():
    with line(1) as env:
        ids = [first + k for first in (0, RESERVED_PLACEMENTS, TEST_PLACEMENTS) for k in range(20)]
        assert len({env.reset(options={"placement": each})[0]["state"][0, 1] for each in ids}) == 60


@given(st.integers(16, 70), st.integers(16, 70), st.sampled_from([1, 2, 4]))
def test_frames_shrink_as_by_pillows_box_filter(height, width, factor):
    frame = np.random.default_rng(height).integers(256, size=(16 * factor, 16 * factor, 3), dtype=np.uint8)
    expected = np.asarray(Image.fromarray(frame).resize((16, 16), Image.Resampling.BOX))
    assert np.abs(keys.resized(frame[None], 16)[0] - expected.astype(int)).max() <= 1
    assert (keys.resized(np.full((1, height, width, 3), 255, np.uint8), 24) == 255).all()


LINE = ["env=gymnasium", "env.tasks=Line-v0", "env.state=[agent]", "env.num_envs=8"]


def test_ppo_learns_from_nothing_and_eval_reads_the_run(tmp_path):
    words = ["policy=mini", "policy.width=32", "algorithm=ppo", "reward=env", "algorithm.critic_warmup=0"]
    words += [
        "env.max_steps=4",
        "algorithm.episodes=32",
        "algorithm.learning_rate=0.003",
        "iterations=8",
        "episodes=24",
    ]
    assert main(["train", *LINE, *words, "validate_every=8", f"out={tmp_path / 'rl'}"]) == 0
    trained = json.loads((tmp_path / "rl/result.json").read_text())
    assert trained["after"]["rate"] > trained["before"]["rate"] + 0.4
    again = [f"policy={tmp_path / 'rl'}", "env.max_steps=4", "episodes=24", f"out={tmp_path / 'eval'}"]
    assert main(["eval", *LINE, *again]) == 0
    scored = json.loads((tmp_path / "eval/result.json").read_text())
    assert scored["rate"] == trained["after"]["rate"] and not scored["protocol"]["libero_score"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["env.settings.seeded=false", "env.num_envs=1"], "cannot repeat one: one seed gives another start each time"),
        (["env.state=[agnt]"], "agent/x"),
        (["env.views.front=agent/x"], "not a colour image"),
        (["env.cameras=[wrist]"], "env.views.wrist=KEY"),
        (["env.success=is_success"], "one of: success"),
        (["env.tasks=CartPole-v1", "env.state=[all]"], "vector of real numbers"),
        (["env.tasks=Nothing-v0"], "Check env.tasks"),
        (["env.tasks=Line-v0,Line-v1"], "one task"),
        (["env.actions=libero"], "takes 1 numbers, not 7"),
    ],
)
def test_refusals(words, message, refusal, tmp_path):
    settings = dict(word.split("=") for word in [*LINE, *words])
    assert message in refusal("train", "policy=mini", *map("=".join, settings.items()), f"out={tmp_path}")


def test_the_expert_and_a_silent_autoreset_mode_are_refused(refusal, tmp_path):
    assert "only LIBERO's tasks" in refusal("eval", "policy=scripted", *LINE, f"out={tmp_path}")

    def silent(env):
        env.metadata = {}
        return env

    with pytest.raises(UserError, match="autoreset_mode"):
        line(wrap=silent)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cameras": 1}, "env.cameras must be a name or a list"),
        ({"privileged": True}, "env.privileged must be a name or a list"),
        ({"views": {"front": 1}}, "env.views.front must be a key"),
        ({"success": 1}, "env.success must be a name"),
        ({"max_steps": 10**30}, "env.max_steps must be a whole number from 1 to"),
    ],
)
def test_values_of_the_wrong_type_or_size_are_refused_from_python(settings, message):
    with pytest.raises(UserError, match=message):
        GymEnv(1, "Line-v0", **settings)
