"""Learning from the arms' queue, and resuming, with no ROS."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from vla_rl import UserError, checkpoint
from vla_rl._support.framing import Framing
from vla_rl.algorithms import GRPO, PPO, OffPolicy
from vla_rl.data import read_episodes
from vla_rl.deploy._background import BackgroundLearning
from vla_rl.deploy._log import ArmLog
from vla_rl.deploy._source import unaided_parts
from vla_rl.real import ArmEpisode, ArmObservation, ArmStep
from vla_rl.rewards import MilestoneReward
from vla_rl.types import LIBERO_ACTIONS, ScoredEpisode

SEEN = ArmObservation({"wrist": np.zeros((16, 16, 3), np.uint8)}, np.zeros(8, np.float32))
SHOWN = np.array([0.8, -0.8, 0, 0, 0, 0, 1], np.float32)
ALONE = [False] * 3


def record(helped, success):
    steps = [ArmStep(SEEN, SHOWN if human else -SHOWN, bool(human), 0.0) for human in np.repeat(helped, 2)]
    return ArmEpisode(steps, helped, success, True)


@pytest.fixture
def first(observe):
    """An episode's first observation."""
    obs = observe(1, np.random.default_rng(0))
    return replace(obs, keys=obs.keys * 0)


@pytest.fixture
def played(make_episode, observe):
    """An episode of three decisions, and its record, in which a person drove through those that `helped` marks."""

    def make(policy, helped, seed):
        success = seed % 2 == 0
        sample = policy.sample(observe(3, np.random.default_rng(seed)), False)
        episode = make_episode(success, [0] * 4, actions=sample.actions, trace=sample.trace, log_prob=sample.log_prob)
        images = {"wrist": np.zeros((4, 16, 16, 3), np.uint8)}
        episode = replace(episode, privileged=np.zeros((4, 0)), images=images, instruction=sample_instruction)
        return replace(episode, state=episode.state.astype(np.float32)), record(helped, success)

    sample_instruction = observe(1, np.random.default_rng(0)).instruction[0]
    return make


@pytest.fixture
def learn(first):
    def run(policy, algorithm, arrivals, out, resume=False, earlier=(), meanwhile=lambda learning: None):
        with closing(BackgroundLearning(policy, algorithm, None, out, seed=0, resume=resume)) as learning:
            learning.prepare(None, "warn")
            for arrival in arrivals:
                learning.add(*arrival)
            learning.start(first, earlier, (), lambda error: None)
            meanwhile(learning)
            learning.finish()
        return learning

    return run


def weights(policy):
    return torch.cat([parameter.detach().flatten() for parameter in policy.rl_parameters()])


def test_a_success_that_a_person_finished_is_not_the_policys(new_policy, played):
    episode, _ = played(new_policy("gaussian"), ALONE, 0)
    scored = ScoredEpisode(episode, np.array([0.1, 0.2, 1]))
    for helped, expected in (
        ([False, False, True], [([0.1, 0.2], False)]),
        ([False, True, False], [([0.1], False), ([1], True)]),
        ([True] * 3, []),
    ):
        assert [(own.tolist(), part.success) for part, own in unaided_parts(scored, helped)] == expected


@pytest.mark.parametrize("kind", [PPO, GRPO])
def test_a_persons_actions_teach_through_imitation_alone(new_policy, played, first, learn, tmp_path, kind):
    errors = {}
    for weight in (0, 1):
        policy = new_policy("gaussian")
        start = np.abs(policy.sample(first, True).actions - SHOWN).mean()
        size = {"episodes": 4, "critic_warmup": 0} if kind is PPO else {"groups": 1, "group_size": 4}
        arrivals = [played(policy, [True] * 3, seed) for seed in range(4)]
        learn(policy, kind(imitation=weight, **size), arrivals, tmp_path / str(weight))
        errors[weight] = np.abs(policy.sample(first, True).actions - SHOWN).mean()
    assert errors[1] < errors[0] == start


def test_takeovers_enter_the_replay_and_draw_the_editor_to_them(new_policy, played, first, learn, tmp_path):
    policy = new_policy("gaussian")
    start = np.abs(policy.sample(first, True).actions - SHOWN).mean()
    arrivals = [played(policy, [True, True, False], seed) for seed in range(4)]
    actor = learn(policy, OffPolicy(episodes=4, warmup=4, updates=10), arrivals, tmp_path).new_actor()
    assert np.abs(actor.sample(first, True).actions - SHOWN).mean() < start - 0.1
    replay = checkpoint.algorithm_state(tmp_path / "latest" / checkpoint.FILE)["replay"]
    assert replay["guided"].tolist() == [True, True, False] * 4
    assert replay["rewards"].tolist() == [0, 0, 1, 0, 0, 0] * 2


def test_an_arm_takes_new_weights_only_as_an_episode_starts(new_policy, played, first, learn, tmp_path):
    policy = new_policy("gaussian")
    before = policy.sample(first, True).actions
    arrivals = [played(policy, ALONE, seed) for seed in range(4)]
    actor = learn(policy, PPO(episodes=4, critic_warmup=0), arrivals, tmp_path).new_actor()
    after = policy.sample(first, True).actions
    assert not np.array_equal(before, after)
    assert np.array_equal(actor.sample(replace(first, keys=np.array([[0, 4]])), True).actions, before)
    assert np.array_equal(actor.sample(first, True).actions, after)


def test_stopped_episodes_teach_nothing_and_the_oldest_are_dropped(new_policy, played, learn, tmp_path):
    policy = new_policy("gaussian")
    arrivals = [played(policy, ALONE, seed) for seed in range(7)]
    arrivals[-1][1].stopped = "a fault"
    result = learn(policy, PPO(episodes=4, critic_warmup=0), arrivals, tmp_path).result
    assert (result["learned_from"], result["dropped"]) == (4, 2)


@pytest.mark.parametrize("groups", [1, 2])
def test_grpo_when_the_episodes_end_just_as_an_update_has_used_them(new_policy, played, learn, tmp_path, groups):
    def await_update(learning):
        while not learning.metrics:
            assert learning._thread.is_alive()
            learning._thread.join(0.01)

    policy = new_policy("gaussian")
    arrivals = [played(policy, ALONE, seed) for seed in range(2 * groups)]
    result = learn(policy, GRPO(groups=groups, group_size=2), arrivals, tmp_path, meanwhile=await_update).result
    assert (result["updates"], result["learned_from"]) == (1, 2 * groups)


def test_a_resumed_run_of_a_users_module_equals_an_unbroken_one(own_policy, played, learn, tmp_path):
    def start():
        return own_policy(LIBERO_ACTIONS, state_size=8), PPO(episodes=2, critic_warmup=0)

    def add_the_rest(learning):
        while not learning.metrics:
            assert learning._thread.is_alive()
            learning._thread.join(0.01)
        for arrival in arrivals[2:]:
            learning.add(*arrival)

    unbroken, algorithm = start()
    arrivals = [played(unbroken, ALONE, seed) for seed in range(4)]
    learn(unbroken, algorithm, arrivals[:2], tmp_path / "unbroken", meanwhile=add_the_rest)
    learn(*start(), arrivals[:2], tmp_path / "broken")
    resumed, algorithm = start()
    result = learn(resumed, algorithm, arrivals[2:], tmp_path / "broken", resume=True).result
    assert (result["updates"], result["learned_from"]) == (2, 4)
    assert weights(resumed).any() and torch.equal(weights(resumed), weights(unbroken))


def test_recorded_takeovers_teach_again_after_resuming(new_policy, played, first, learn, tmp_path):
    with closing(ArmLog(tmp_path, LIBERO_ACTIONS, Framing(16), first.instruction[0], 2)) as log:
        log.keep(0, record([False, True, True], True))
        earlier = list(log.earlier_episodes())
    policy = new_policy("gaussian")
    start = np.abs(policy.sample(first, True).actions - SHOWN).mean()
    failures = [played(policy, ALONE, seed) for seed in (1, 3)]
    learn(policy, GRPO(groups=1, group_size=2, imitation=1), failures, tmp_path, earlier=earlier)
    assert np.abs(policy.sample(first, True).actions - SHOWN).mean() < start


def test_the_recordings_go_on_after_a_kill_in_the_middle_of_one(tmp_path):
    with closing(ArmLog(tmp_path, LIBERO_ACTIONS, Framing(16), "go", 3)) as log:
        log.keep(0, record(ALONE, True))
    stored = json.loads((tmp_path / "episodes.json").read_text())
    (tmp_path / "episodes.json").write_text(json.dumps(stored | {"takes": stored["takes"] * 2}))
    with pytest.raises(UserError, match="instruction='go'"):
        ArmLog(tmp_path, LIBERO_ACTIONS, Framing(16), "stay", 3)
    with closing(ArmLog(tmp_path, LIBERO_ACTIONS, Framing(16), "go", 3)) as log:
        assert log.played() == 1
        log.keep(0, record(ALONE, False))
    assert [episode.success for episode in read_episodes(tmp_path / "dataset")] == [True, False]


def test_a_model_that_an_arm_cannot_audit_is_refused_only_if_that_is_asked(new_policy, tmp_path, capsys):
    class Halfway:
        def progress(self, clip, instruction):
            return np.linspace(0, 0.5, len(clip))

    reward = MilestoneReward(model=Halfway())
    with closing(BackgroundLearning(new_policy("gaussian"), PPO(), reward, tmp_path, seed=0, resume=False)) as learning:
        with pytest.raises(UserError, match="is not audited"):
            learning.prepare(None, "require")
        learning.prepare(None, "warn")
    assert "is not audited" in capsys.readouterr().err


@pytest.mark.parametrize("killed", ["in the episode", "before its steps were deleted"])
def test_a_kill_loses_only_the_steps_since_the_last_save(tmp_path, monkeypatch, killed):
    whole, so_far = record([False, True, True], True), ArmEpisode()
    with closing(ArmLog(tmp_path, LIBERO_ACTIONS, Framing(16), "go", 3)) as log, monkeypatch.context() as patch:
        for count in (2, 5):
            so_far.steps = whole.steps[:count]
            log.keep_so_far(0, so_far)
        if killed != "in the episode":
            patch.setattr("vla_rl.deploy._under_way.UnderWay.forget", lambda *_: None)
            log.keep(0, whole)
    with closing(ArmLog(tmp_path, LIBERO_ACTIONS, Framing(16), "go", 3)) as log:
        (kept,) = log.earlier_episodes()
        steps = kept.read_steps()
    assert (len(steps), kept.stopped) == ((5, "the process was killed") if killed == "in the episode" else (6, None))
    np.testing.assert_array_equal([step.action for step in steps], [step.action for step in whole.steps[: len(steps)]])
    assert not list((tmp_path / "under-way").iterdir())
