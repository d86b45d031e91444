"""The scripted expert reaches each kind of goal, from fresh placements, and from the state alone."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest

from vla_rl.sim.expert import ScriptedExpert
from vla_rl.types import Observation

OPEN_THE_HAND = np.array([[0, 0, 0, 0, 0, 0, -1.0]])


def make_env(task):
    return closing(gymnasium.make_vec("vla_rl/Libero-v0", num_envs=1, tasks=[task], cameras=(), threads=1))


def act(expert, obs, info):
    return expert.sample(Observation({}, obs["state"], info["instruction"], None, info)).actions


def play(env, expert, obs, info, until=lambda info: False):
    while not until(info):
        obs, _, terminated, truncated, info = env.step(act(expert, obs, info))
        if terminated[0] or truncated[0]:
            break
    return obs, info


@pytest.mark.parametrize(
    "task",
    [
        pytest.param("libero_goal/3", id="open a drawer, then put a bowl inside"),
        pytest.param("libero_goal/5", id="push a plate"),
        pytest.param("libero_10/2", id="turn on the stove, then put a moka pot on it"),
        pytest.param("libero_10/3", id="fill a drawer, then close it"),
        pytest.param("libero_10/9", id="put a mug in the microwave, then close it"),
        pytest.param("libero_90/39", id="turn off the stove"),
    ],
)
def test_reaches_the_goal(task):
    with make_env(task) as env:
        _, info = play(env, ScriptedExpert(), *env.reset(options={"placement": 0}))
    assert info["success"][0]


@pytest.mark.parametrize("task", ["libero_object/0", "libero_spatial/2"])
def test_recovers_from_a_drop(task):
    with make_env(task) as env:
        expert = ScriptedExpert()
        obs, info = play(env, expert, *env.reset(options={"placement": 0}), until=lambda i: i["stage"][0] == "carry")
        for _ in range(5):
            obs, *_, info = env.step(act(expert, obs, info))
        assert info["stage"] == ["carry"]
        for _ in range(12):
            obs, *_, info = env.step(OPEN_THE_HAND)
        assert info["stage"][0] in ("reach", "grasp")
        _, info = play(env, expert, obs, info)
    assert info["success"][0]


def test_an_action_depends_on_the_state_alone():
    with make_env("libero_spatial/2") as env:
        expert, start = ScriptedExpert(), env.reset(options={"placement": 1})
        first = act(expert, *start)
        play(env, expert, *start)
    assert first.shape == (1, 1, 7)
    assert np.abs(first).max() <= 1
    np.testing.assert_array_equal(act(expert, *start), first)
