from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from vla_rl.algorithms import GRPO, PPO
from vla_rl.deploy._learner import Learner, unaided_parts
from vla_rl.real._pilot import Step, Take, View

VIEW = View({"wrist": np.zeros((16, 16, 3), np.uint8)}, np.zeros(8, np.float32))
SHOWN = np.array([0.8, -0.8, 0, 0, 0, 0, 1], np.float32)


@pytest.fixture
def played(make_episode, observe):
    """An episode of three decisions, and the take, in which a person drove through those that `helped` marks."""

    def make(policy, helped, success, seed):
        sample = policy.sample(observe(3, np.random.default_rng(seed)), False)
        episode = make_episode(success, [0] * 4, actions=sample.actions, trace=sample.trace, log_prob=sample.log_prob)
        steps = [Step(VIEW, SHOWN if human else -SHOWN, human, 0) for human in np.repeat(helped, 2)]
        return replace(episode, privileged=np.zeros((4, 0))), Take(steps, helped, success, True)

    return make


def learn(policy, algorithm, arrivals, out):
    with closing(Learner(policy, algorithm, None, None, out, 0)) as learner:
        for arrival in arrivals:
            learner.add(*arrival)
        learner.start(8, lambda error: None)
        actor = learner.new_actor()
        learner.finish()
    return learner, actor


def test_a_success_that_a_person_finished_is_not_the_policys(new_policy, played):
    episode, _ = played(new_policy("gaussian"), [False] * 3, True, 0)
    rewards = np.array([0.1, 0.2, 1])
    for helped, expected in (
        ([False, False, True], [([0.1, 0.2], False)]),
        ([False, True, False], [([0.1], False), ([1], True)]),
        ([True] * 3, []),
    ):
        assert [(own.tolist(), part.success) for part, own in unaided_parts(episode, rewards, helped)] == expected


@pytest.mark.parametrize("kind", [PPO, GRPO])
def test_a_persons_actions_teach_through_imitation_alone(new_policy, played, observe, tmp_path, kind):
    seen, errors = observe(1, np.random.default_rng(0)), {}
    for weight in (0, 1):
        policy = new_policy("gaussian")
        start = np.abs(policy.sample(seen, True).actions - SHOWN).mean()
        size = {"episodes": 4, "critic_warmup": 0} if kind is PPO else {"groups": 1, "group_size": 4}
        arrivals = [played(policy, [True] * 3, seed % 2 == 0, seed) for seed in range(4)]
        learn(policy, kind(imitation=weight, **size), arrivals, tmp_path / str(weight))
        errors[weight] = np.abs(policy.sample(seen, True).actions - SHOWN).mean()
    assert errors[1] < errors[0] == start


def test_an_arm_keeps_its_weights_until_it_asks_and_stopped_episodes_teach_nothing(new_policy, played, tmp_path):
    policy = new_policy("gaussian")
    first = [parameter.clone() for parameter in policy.rl_parameters()]
    arrivals = [played(policy, [False] * 3, seed % 2 == 0, seed) for seed in range(7)]
    arrivals[-1][1].stopped = "a fault"
    learner, actor = learn(policy, PPO(episodes=4, critic_warmup=0), arrivals, tmp_path)
    assert (learner.result["learned_from"], learner.result["dropped"]) == (4, 2)
    assert all(map(torch.equal, actor.rl_parameters(), first))
    learner.refresh(actor)
    assert all(map(torch.equal, actor.rl_parameters(), policy.rl_parameters()))
    assert not all(map(torch.equal, actor.rl_parameters(), first))
