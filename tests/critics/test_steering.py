"""Critics and steering, on a task whose best action is known: a chunk succeeds if its mean x is above 0.1."""

import json
from dataclasses import replace
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch

from vla_rl import UserError, checkpoint
from vla_rl._adapters.actor import actor_traits
from vla_rl._nn.hl_gauss import expectation, histogram
from vla_rl._settings.critic import CriticSettings
from vla_rl.algorithms import GRPO
from vla_rl.cli import main
from vla_rl.critic import train_critic
from vla_rl.critics import QCritic, read_transitions
from vla_rl.critics._networks import SUPPORT
from vla_rl.critics._offline import DEAS, conservative_gap, expectile_weights
from vla_rl.critics._transitions import chunk_reward, discounted_returns
from vla_rl.data import LeRobotWriter, read_episodes
from vla_rl.rewards import SuccessReward
from vla_rl.steering import Steered
from vla_rl.train import train
from vla_rl.types import LIBERO_ACTIONS, RunInfo, Sample


class Preference:
    action_spec, cameras, horizon = LIBERO_ACTIONS, (), 2

    def __init__(self, values=None):
        self.values = values

    def q(self, obs, actions):
        return actions[..., 0].mean(2) if self.values is None else np.tile(self.values, (len(actions), 1))


@pytest.fixture(scope="module")
def trials(tmp_path_factory, new_policy, observe):
    """Episodes of two chunks. The first decides, and the state then shows how."""
    root, policy = tmp_path_factory.mktemp("trials"), new_policy("residual")
    writer = LeRobotWriter(root, LIBERO_ACTIONS, {})
    chunks = policy.candidates(observe(120, np.random.default_rng(0)), 2)
    bar = np.median(chunks[:, 0, :, 0].mean(1))
    for actions in chunks.reshape(-1, 4, 7):
        success = actions[:2, 0].mean() > bar
        state = np.outer([0, 0.5, 1, 1], np.full(8, 3.0 if success else -3.0)).astype(np.float32)
        columns = {"observation.state": state, "action": actions, "next.done": np.arange(4) == 3}
        columns["next.reward"] = np.float32([0, 0, 0, success])
        writer.add("go", columns, {"wrist": np.zeros((4, 16, 16, 3), np.uint8)})
    writer.close()
    return root, bar


def test_worked_values():
    target = histogram(torch.tensor([0.6, 1.0]), 0, 1, 4)
    assert target[0].tolist() == pytest.approx([0.030815, 0.270564, 0.499808, 0.198814], abs=1e-5)
    assert expectation(target.log(), 0, 1).tolist() == pytest.approx([0.591655, 0.827463], abs=1e-5)
    assert expectation(histogram(torch.tensor(7.0), 0, 1, 101).log(), 0, 1) == pytest.approx(0.993167, abs=1e-5)
    assert chunk_reward(np.array([-1, -1, -1, 0]), 0.9) == pytest.approx(-2.71)
    assert discounted_returns(np.array([-1, -1, -1, 0, 0, 0]), 0.98) == pytest.approx([-2.9404, -1.98, -1, 0, 0, 0])
    assert expectile_weights(torch.tensor([True, False]), 0.7).tolist() == pytest.approx([0.7, 0.3])
    gap = conservative_gap(
        torch.tensor([-2.0]), torch.tensor([[-9.0]]), torch.tensor([[-9.0, -1]]), torch.tensor([-3.0])
    )
    assert float(gap) == pytest.approx(np.log(np.exp([-9, -3, -1]).sum()) + 2)


def test_a_chunk_never_reaches_past_its_episode(trials, new_policy):
    recordings = {recording.success: recording for recording in read_episodes(trials[0])}
    critic = QCritic(new_policy("residual"), 1)
    won, lost = (read_transitions(recordings[key], critic, 0.5, 1.0) for key in (True, False))
    assert won.discounts.tolist() == [0.5, 0.5, 0, 0] and won.rewards.tolist() == [-0.5, -0.5, -0.25, 0]
    assert lost.returns.tolist() == [-1] * 4 and won.next_features[0].equal(won.features[2])


@pytest.mark.parametrize(
    ("success", "expected"),
    [(True, [-0.2 - 0.8 * 0.5, -0.2 - 0.8 * 0.25, -1 / 9.5, 0]), (False, [-0.6, -0.4, -1, -1])],
)
def test_deas_bootstraps_from_the_value_of_the_next_chunks_state(trials, new_policy, success, expected):
    """With discounts of 0.9 within a chunk and 0.8 between them, a chunk costs 1.9 and never succeeding 9.5."""
    recording = next(recording for recording in read_episodes(trials[0]) if recording.success is success)
    critic = QCritic(new_policy("residual"), DEAS.bins)
    batch = read_transitions(recording, critic, 0.8, 0.9)
    learner = DEAS(critic, CriticSettings(method="deas", discount=0.8), np.random.default_rng(0))
    values_of_steps = torch.tensor([-0.9, -0.7, -0.5, -0.25])
    steps = torch.arange(4.0)[:, None].expand_as(batch.features)  # features that say which step they are of
    batch = replace(batch, features=steps, next_features=steps[[2, 3, 3, 3]])
    learner.state_value = lambda features: (
        histogram(values_of_steps[features[:, 0].long()], *SUPPORT, DEAS.bins).clamp(min=1e-12).log()
    )

    # A cross-entropy's gradient is the prediction less the target, so it shows the target that the loss used.
    outputs = torch.zeros(2, 4, DEAS.bins, requires_grad=True)
    learner.loss(batch, batch.features, outputs).backward()
    targets = outputs.softmax(-1) - 8 * outputs.grad
    for twin in targets.detach():
        assert expectation(twin.clamp(min=1e-12).log(), *SUPPORT).tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("method", ["calql", "iql", "deas"])
def test_steering_by_a_trained_critic_beats_a_random_pick(method, trials, new_policy, observe, tmp_path):
    policy, (data, bar) = new_policy("residual"), trials
    result = train_critic(policy, data, tmp_path, method=method, steps=250, discount=0.8)
    obs, critic = observe(200, np.random.default_rng(1)), QCritic.load(tmp_path)
    shared, chance = Steered(policy, critic), Steered(policy, None)
    steered, picked = ((actor.sample(obs, True).actions[..., 0].mean(1) > bar).mean() for actor in (shared, chance))
    assert steered > 0.9 and 0.35 < picked < 0.65 and result["episodes"] == 120
    assert shared._shares_backbone and not Steered(new_policy("residual", seed=1), critic)._shares_backbone
    apart = Steered(policy, critic)
    apart._shares_backbone = False
    np.testing.assert_array_equal(apart.sample(obs, True).actions, shared.sample(obs, True).actions)


@pytest.mark.parametrize(("space", "distinct"), [("joint_position", 4), ("joint_delta", 1), ("end_effector_delta", 1)])
def test_targets_beyond_one_differ_and_changes_beyond_one_do_not(new_policy, observe, space, distinct):
    policy = new_policy("residual")
    policy.action_spec = replace(LIBERO_ACTIONS, space=space)
    critic, obs = QCritic(policy, 1), observe(1, np.random.default_rng(0))
    values = {critic.q(obs, np.full((1, 1, 2, 7), command)).item() for command in (1.0, 1.3, 2.0, 2.7)}
    assert len(values) == distinct


@pytest.mark.parametrize("head", ["token", "gaussian", "residual"])
def test_candidates_come_from_one_pass_and_begin_with_the_plain_sample(head, new_policy, observe):
    policy, passes, obs = new_policy(head), [], observe(3, np.random.default_rng(0))
    policy.trunk.register_forward_hook(lambda *_: passes.append(1))
    chunks = policy.candidates(obs, 5)
    assert len(passes) == 1 and chunks.shape == (3, 5, 2, 7)
    np.testing.assert_allclose(chunks[:, 0], policy.sample(obs, False).actions, atol=1e-6)


def test_the_pick_follows_the_softmax(new_policy, observe):
    policy, obs = new_policy("gaussian"), observe(4000, np.random.default_rng(0))
    chunks = policy.candidates(obs, 3)
    for beta, expected in ((1, [0.259496, 0.705385, 0.035119]), (0, [0, 1, 0])):
        picked = Steered(policy, Preference([-10, -9, -12]), 3, beta).sample(obs, False).actions
        assert (chunks == picked[:, None]).all((2, 3)).mean(0) == pytest.approx(expected, abs=0.02)


def test_any_stochastic_actor_can_be_steered_and_no_other(observe):
    class Wobbly:
        action_spec, cameras, noise = LIBERO_ACTIONS, (), 1.0

        def sample(self, obs, greedy):
            return Sample(
                np.array([np.random.default_rng(key).normal(0, self.noise, (2, 7)) for key in obs.keys.tolist()])
            )

    obs, actor = observe(50, np.random.default_rng(0)), Wobbly()
    obs.keys[:, 1] = 0
    assert Steered(actor, Preference()).sample(obs, False).actions[..., 0].mean() > 1
    with pytest.raises(UserError, match="finite value"):
        Steered(actor, Preference([np.nan] * 16)).sample(obs, False)
    actor.noise = 0
    with pytest.raises(UserError, match="same chunk every time"):
        Steered(actor, Preference()).sample(obs, False)


def test_a_steered_actor_offers_what_the_actor_does():
    class Picky:
        action_spec, cameras = LIBERO_ACTIONS, ("wrist",)
        image_size, horizon, instructions, needs_simulator = 48, 2, ("go",), True
        trained_on: ClassVar = {"tasks": ["libero_goal"]}

        def sample(self, obs, greedy):
            raise NotImplementedError

        def check_tasks(self, names):
            raise UserError(f"Not {names[0]}.")

    for critic in (None, Preference()):
        traits = actor_traits(Steered(Picky(), critic))
        for name in ("image_size", "horizon", "instructions", "needs_simulator", "trained_on"):
            assert getattr(traits, name) == getattr(Picky, name)
        with pytest.raises(UserError, match="Not this"):
            traits.check_tasks(["this"])


def test_a_faulty_actor_or_critic_is_told_which_member(new_policy, observe):
    policy, obs = new_policy("gaussian"), observe(3, np.random.default_rng(0))
    with pytest.raises(UserError, match="lacks `horizon`"):
        Steered(policy, SimpleNamespace(action_spec=LIBERO_ACTIONS, cameras=()))
    for chunks, message in ((np.zeros((3, 2, 7)), r"shape \[3, 2, 7\]"), (np.full((3, 16, 2, 7), np.nan), "NaN")):
        policy.candidates = lambda obs, count, chunks=chunks: chunks
        with pytest.raises(UserError, match=f"Mini.candidates returned {message}"):
            Steered(policy, None).sample(obs, False)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("horizon", 8, "chunks of 8"),
        ("action_spec", replace(LIBERO_ACTIONS, scale=(1.0,) * 6), "critic's actions have scale"),
    ],
)
def test_a_critic_for_other_actions_is_refused(new_policy, name, value, message):
    setattr(critic := Preference(), name, value)
    with pytest.raises(UserError, match=message):
        Steered(new_policy("residual"), critic)


def test_steered_actions_never_enter_a_ratio(new_policy, observe, make_episode, tmp_path):
    policy, algorithm = new_policy("residual"), GRPO()
    steered = Steered(policy, Preference())
    with pytest.raises(UserError, match="no steered"):
        train(steered, None, tmp_path, algorithm=algorithm, reward=SuccessReward())
    sample = steered.sample(observe(1, np.random.default_rng(0)), False)
    algorithm.setup(policy, RunInfo())
    with pytest.raises(UserError, match="no ratio"):
        algorithm.update([make_episode(True, trace=sample.trace, log_prob=sample.log_prob)], [np.ones(1)], None)


def test_from_rollouts_to_a_steered_score(demos, cloned, tmp_path, refusal):
    short, policy = ["env.max_steps=20", "episodes=2"], f"policy={cloned}"
    assert main(["demos", policy, "rollouts=true", *short, f"out={tmp_path / 'rollouts'}"]) == 0
    rollout = read_episodes(tmp_path / "rollouts")[0]
    assert rollout.success is False and rollout.length == 20
    assert "nothing to steer towards" in refusal(
        "critic", policy, f"data={tmp_path / 'rollouts'}", f"out={tmp_path / 'x'}"
    )
    assert main(["critic", policy, f"data={demos},{tmp_path / 'rollouts'}", "steps=5", f"out={tmp_path / 'q'}"]) == 0
    assert main(["eval", policy, f"steering={tmp_path / 'q'}", "candidates=4", *short, f"out={tmp_path / 'eval'}"]) == 0
    assert json.loads((tmp_path / "eval/result.json").read_text())["protocol"]["decoding"] == "best of 4"
    assert "same chunk" in refusal(
        "eval", "policy=scripted", "env.tasks=libero_object/0", "steering=random", *short, f"out={tmp_path / 'y'}"
    )
    with pytest.raises(UserError, match="holds no critic"):
        QCritic.load(cloned / "checkpoint" / checkpoint.FILE)
