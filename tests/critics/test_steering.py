"""Critics and steering, on a task whose best action is known: the greedy chunk, moved along x."""

import functools
import json
from dataclasses import replace
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch

from vla_rl import UserError, checkpoint
from vla_rl._adapters.actor import actor_traits
from vla_rl._edit_space import EditSpace
from vla_rl._edits import Sizes
from vla_rl._nn import storage
from vla_rl._nn.hl_gauss import expectation, histogram
from vla_rl._settings.critic import CriticSettings
from vla_rl.algorithms import GRPO
from vla_rl.cli import main
from vla_rl.critic import train_critic
from vla_rl.critics import QCritic
from vla_rl.critics._edit_critic import SUPPORT, Networks
from vla_rl.critics._familiarity import Familiarity
from vla_rl.critics._offline import DEAS, conservative_gap, expectile_weights
from vla_rl.critics._transitions import chunk_cost, transitions_of
from vla_rl.data import LeRobotWriter, read_episodes
from vla_rl.data._recording import Broken
from vla_rl.evaluate import audit_critic
from vla_rl.evaluate._q_audit import measures
from vla_rl.rewards import SuccessReward
from vla_rl.sim.env import LiberoEnv
from vla_rl.steering import Steered
from vla_rl.train import train
from vla_rl.types import LIBERO_ACTIONS, RunInfo, Sample


class Preference:
    action_spec, cameras, horizon = LIBERO_ACTIONS, (), 2

    def __init__(self, values=None):
        self.values = values

    def q(self, obs, actions):
        self.offered = actions
        return actions[..., 0].mean(2) if self.values is None else np.tile(self.values, (len(actions), 1))


def succeeds(changes):
    return changes[..., :2, 0].mean(-1) > 0.05


@pytest.fixture(scope="module")
def trials(tmp_path_factory, new_policy, observe):
    """Episodes of two chunks. The first decides, and the state then shows how."""
    root, policy = tmp_path_factory.mktemp("trials"), new_policy("residual")
    writer = LeRobotWriter(root, LIBERO_ACTIONS, {})
    rng, space = np.random.default_rng(0), EditSpace(LIBERO_ACTIONS)
    greedy = policy.sample(observe(1, rng), True).actions
    for edits in space.scatter(rng, 60, 2):
        actions = space.apply(greedy, edits).reshape(4, 7)
        success = succeeds(actions[:2] - greedy[0])
        state = np.outer([0, 0.5, 1, 1], np.full(8, 3.0 if success else -3.0)).astype(np.float32)
        columns = {"observation.state": state, "action": actions, "next.done": np.arange(4) == 3}
        columns["next.reward"] = np.float32([0, 0, 0, success])
        writer.add("go", columns, {"wrist": np.zeros((4, 16, 16, 3), np.uint8)})
    writer.close()
    return root


def test_worked_values():
    target = histogram(torch.tensor([0.6, 1.0]), 0, 1, 4)
    assert target[0].tolist() == pytest.approx([0.030815, 0.270564, 0.499808, 0.198814], abs=1e-5)
    assert expectation(target.log(), 0, 1).tolist() == pytest.approx([0.591655, 0.827463], abs=1e-5)
    assert expectation(histogram(torch.tensor(7.0), 0, 1, 101).log(), 0, 1) == pytest.approx(0.993167, abs=1e-5)
    assert chunk_cost(3, 0.9) == pytest.approx(2.71)
    assert expectile_weights(torch.tensor([True, False]), 0.7).tolist() == pytest.approx([0.7, 0.3])
    gap = conservative_gap(
        torch.tensor([-2.0]), torch.tensor([[-9.0]]), torch.tensor([[-9.0, -1]]), torch.tensor([-3.0])
    )
    assert float(gap) == pytest.approx(np.log(np.exp([-9, -3, -1]).sum()) + 2)


@pytest.mark.parametrize(("success", "last"), [(True, 1 - 1 / 9.5), (False, 0)])
def test_an_episodes_values_are_those_of_a_cost_for_each_step(success, last):
    """With discounts of 0.9 within a chunk and 0.8 between them, a chunk costs 1.9 and never succeeding 9.5."""
    decisions = {"situations": np.arange(5.0)[:, None], "edits": np.zeros((5, 1)), "steps": np.full(5, 2)}
    found = transitions_of(decisions, success, 2, 0.8, 0.9, np.ones(1))
    q = [last - 1]
    for _ in range(4):
        q.insert(0, -1.9 / 9.5 + 0.8 * q[0])
    assert (found.returns - 1).tolist() == pytest.approx(q, abs=1e-6)
    assert found.discounts.tolist() == pytest.approx([0.64, 0.64, 0.64, 0, 0])
    assert found.later[:3, 0].tolist() == [2, 3, 4]
    assert found.rewards.tolist() == [0, 0, 0, *found.returns[3:].tolist()]


def test_deas_bootstraps_from_the_value_of_the_later_state():
    sizes = Sizes(0, 1)
    learner = DEAS(Networks(sizes, 4, DEAS.bins), EditSpace(LIBERO_ACTIONS), CriticSettings(), np.random.default_rng(0))
    learner.state_value.forward = lambda later: histogram(later[None] / 10, *SUPPORT, DEAS.bins).clamp(min=1e-12).log()
    decisions = {"situations": np.arange(5, dtype=np.float32)[:, None], "edits": np.zeros((5, 4)), "steps": np.ones(5)}
    batch = transitions_of(decisions, True, 2, 0.5, 0.9, np.ones(1))
    assert learner.q_targets(batch, batch.later)[0].tolist() == pytest.approx([0.05, 0.075, 0.1, 0.5, 1], abs=1e-3)


@pytest.fixture(scope="module")
def critics(trials, new_policy, tmp_path_factory):
    @functools.cache
    def trained(method):
        out = tmp_path_factory.mktemp(method)
        steps = 400 if method == "deas" else 120  # a histogram starts flat
        assert train_critic(new_policy("residual"), trials, out, method=method, steps=steps)["episodes"] == 60
        return out

    return trained


@pytest.mark.parametrize("method", ["calql", "iql", "deas"])
def test_steering_by_a_trained_critic_beats_greedy_and_a_random_pick(method, critics, new_policy, observe):
    policy, obs = new_policy("residual"), observe(200, np.random.default_rng(1))
    greedy = policy.sample(obs, True).actions
    steered, picked = (
        Steered(policy, critic).sample(obs, True).actions for critic in (QCritic.load(critics(method)), None)
    )
    assert succeeds(steered - greedy).mean() > 0.9 and succeeds(picked - greedy).mean() < 0.5


def test_a_critic_runs_its_own_policy_once_and_can_steer_another(critics, new_policy, observe):
    policy, passes, obs = new_policy("residual"), [], observe(20, np.random.default_rng(1))
    policy.trunk.register_forward_hook(lambda *_: passes.append(1))
    shared = Steered(policy, QCritic.load(critics("iql"), policy=policy)).sample(obs, True).actions
    assert len(passes) == 1

    class Wrapped:
        action_spec, cameras = policy.action_spec, policy.cameras

        def sample(self, obs, greedy):
            return policy.sample(replace(obs, images={"wrist": obs.images["wrist"][:, :16, :16]}), greedy)

    larger = replace(obs, images={"wrist": np.zeros((20, 32, 32, 3), np.uint8)})
    apart = Steered(Wrapped(), QCritic.load(critics("iql"), policy=Wrapped())).sample(larger, True).actions
    np.testing.assert_array_equal(apart, shared)


def test_a_scene_that_the_critic_never_saw_gets_the_greedy_chunk(critics, new_policy, observe):
    policy, obs = new_policy("residual"), observe(2, np.random.default_rng(1))
    obs.images["wrist"][1, 4:6, 4:6] = 80
    steered = Steered(policy, QCritic.load(critics("iql"))).sample(obs, True).actions
    assert (steered == policy.sample(obs, True).actions).all((1, 2)).tolist() == [False, True]


def test_an_episode_that_began_in_another_scene_stays_greedy_until_the_next(critics, new_policy, observe):
    policy = new_policy("residual")
    actor = Steered(policy, QCritic.load(critics("iql")))

    def is_greedy(step, is_strange):
        obs = replace(observe(2, np.random.default_rng(1)), keys=np.array([[7, step], [8, step]]))
        obs.images["wrist"][1, 4:6, 4:6] = 80 * is_strange
        return (actor.sample(obs, True).actions == policy.sample(obs, True).actions).all((1, 2)).tolist()

    assert is_greedy(step=0, is_strange=True) == [False, True]
    assert is_greedy(step=2, is_strange=False) == [False, True]
    assert is_greedy(step=0, is_strange=False) == [False, False]


def test_a_start_is_strange_only_beyond_how_the_others_vary():
    """Brightness runs from 0 to 190 in steps of 10, so every start is 10 levels from the nearest other."""

    def frames(levels):
        return torch.tensor(levels, dtype=torch.uint8).view(-1, 1, 1, 1, 1).expand(-1, 1, 3, 32, 32)

    rng = np.random.default_rng(0)
    starts = Familiarity.of_starts(frames(range(0, 200, 10)), rng)
    assert starts.limits.tolist() == pytest.approx([11.5])
    assert starts.knows(frames([95, 201, 202])).tolist() == [True, True, False]
    assert Familiarity.of_starts(frames(range(9)), rng).knows(frames([255])).all()


def test_the_imitator_takes_the_mean_edit_of_the_successes(critics, trials, new_policy, observe):
    policy, obs = new_policy("residual"), observe(1, np.random.default_rng(1))
    critic = QCritic.load(critics("deas"))
    greedy = policy.sample(obs, True).actions
    moves = {True: [], False: []}
    for recording in read_episodes(trials):
        moves[recording.success].append((recording.column("action")[:2] - greedy[0])[:, 0].mean())
    imitated = (critic.imitated(critic.look(obs)) - greedy)[..., 0].mean()
    assert imitated == pytest.approx(np.mean(moves[True]), abs=0.02) and imitated > np.mean(moves[False]) + 0.1


@pytest.mark.parametrize(("version", "lacking"), [(2, ("start", "imitator")), (3, ("imitator",))])
def test_an_older_critic_opens_and_gives_the_same_values(critics, new_policy, observe, tmp_path, version, lacking):
    newer = QCritic.load(critics("iql"))
    newer.save(tmp_path, "iql")
    header, tensors = storage.read(tmp_path / "critic.safetensors", "critic", 4, "")
    older = {name: tensor.clone() for name, tensor in tensors.items() if not name.startswith(lacking)}
    storage.write(tmp_path / "critic.safetensors", header | {"format": version}, older)
    QCritic.load(tmp_path).save(tmp_path / "again", "iql")
    policy, obs = new_policy("residual"), observe(20, np.random.default_rng(1))
    greedy = policy.sample(obs, True).actions
    for critic in map(QCritic.load, (tmp_path, tmp_path / "again")):
        assert np.array_equal(critic.q(obs, greedy[:, None]), newer.q(obs, greedy[:, None]))
        assert succeeds(Steered(policy, critic).sample(obs, True).actions - greedy).mean() > 0.9


def test_a_critic_keeps_its_framing_and_steers_only_a_policy_with_the_same_view(trials, new_policy, tmp_path):
    policy = new_policy("gaussian")
    policy.framing = {"turn": {"wrist": 180}}
    train_critic(policy, trials, tmp_path, steps=1)
    critic = QCritic.load(tmp_path, policy=new_policy("gaussian"))
    assert actor_traits(Steered(policy, critic)).framing.turn == {"wrist": 180}
    with pytest.raises(UserError, match="differently"):
        Steered(new_policy("gaussian"), critic)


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


@pytest.mark.parametrize(
    ("beta", "expected"), [(1, [0.268941, 0.731059, 0]), (0, [0, 1, 0])], ids=["softmax", "the best"]
)
def test_the_pick_is_never_worse_than_the_greedy_chunk(new_policy, observe, beta, expected):
    critic, obs = Preference([-10, -9, -12]), observe(2000, np.random.default_rng(0))
    policy = new_policy("gaussian")
    picked = Steered(policy, critic, 3, beta).sample(obs, False).actions
    np.testing.assert_array_equal(critic.offered[:, 0], policy.sample(obs, True).actions)
    assert (critic.offered == picked[:, None]).all((2, 3)).mean(0) == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize(("caution", "leaves"), [(0, True), (0.9, True), (1.1, False)])
def test_the_greedy_chunk_is_left_only_if_the_members_agree(critics, new_policy, observe, caution, leaves):
    policy, obs = new_policy("residual"), observe(1, np.random.default_rng(0))
    critic = QCritic.load(critics("iql"))
    critic.members = lambda proposal, chunks: np.array([[[0.5, 0.5]], [[0.25, 0.45]]])  # gains of 0.1 +- 0.1
    critic.edit_costs = lambda imitated, chunks, values: np.zeros((1, 2))
    steered = Steered(policy, critic, 2, caution=caution).sample(obs, True).actions
    assert np.array_equal(steered, policy.sample(obs, True).actions) != leaves


def test_nearness_to_the_successes_does_not_excuse_a_worse_value(critics, new_policy, observe):
    policy, obs = new_policy("residual"), observe(1, np.random.default_rng(0))
    critic = QCritic.load(critics("iql"))
    critic.members = lambda proposal, chunks: np.array([[[0.5, 0.49]]])
    critic.edit_costs = lambda imitated, chunks, values: np.array([[1.0, 0.0]])
    assert np.array_equal(Steered(policy, critic, 2).sample(obs, True).actions, policy.sample(obs, True).actions)


def test_distance_from_the_successes_costs_a_share_of_the_moments_value(critics):
    chunks = np.zeros((1, 3, 2, 7), np.float32)
    chunks[0, :, :, 0] = [[0], [0.25], [0.5]]  # edits of 0, 0.5 and 1
    costs = QCritic.load(critics("iql")).edit_costs(chunks[:, 2], chunks, np.full((5, 1, 3), -0.52))
    assert costs[0] == pytest.approx([0.2, 0.05, 0])


def test_a_deterministic_actor_is_steered_by_edits(observe):
    still = SimpleNamespace(
        action_spec=LIBERO_ACTIONS, cameras=(), sample=lambda obs, greedy: Sample(np.zeros((50, 2, 7)))
    )
    obs = observe(50, np.random.default_rng(0))
    moves = Steered(still, Preference()).sample(obs, False).actions[..., 0]
    assert moves.mean() > 0.1 and moves.min() >= 0 and moves.max() <= 0.5
    with pytest.raises(UserError, match="finite value"):
        Steered(still, Preference([np.nan] * 16)).sample(obs, False)


def test_the_audit_correlates_within_moments():
    """In the first, Q is right; in the second it swaps two of three; the last says nothing."""
    result = measures(np.array([[1, 3, 2], [-5, -7, -6], [0, 1, 2]]), np.array([[0, 0.9, 0.5], [0.9, 0.5, 0], [0] * 3]))
    assert (result["informative_moments"], result["correlation"]["mean"]) == (2, pytest.approx(0.75))
    assert [result[f"after_{pick}"]["successes"] for pick in ("best", "greedy", "worst")] == [2, 1, 1]


def test_the_audit_runs_each_candidate_from_the_restored_moment(tmp_path, monkeypatch):
    stepped, step = [], LiberoEnv.step
    monkeypatch.setattr(
        LiberoEnv, "step", lambda env, actions, rows=None: stepped.append(actions) or step(env, actions, rows)
    )
    still = SimpleNamespace(
        action_spec=LIBERO_ACTIONS, cameras=(), sample=lambda obs, greedy: Sample(np.zeros((len(obs.state), 2, 7)))
    )
    make_env = functools.partial(LiberoEnv, 3, ["libero_object/0"], (), max_steps=2)
    (trial,) = audit_critic(still, Preference(), make_env, tmp_path, moments=1, candidates=3)["trials"]
    assert stepped[-1][..., 0].mean(1).tolist() == pytest.approx(trial["values"]) and np.ptp(trial["values"]) > 0


def test_the_audit_does_not_pass_a_restored_moment_off_as_a_start(tmp_path, monkeypatch):
    steps, sample = [], Steered.sample
    monkeypatch.setattr(
        Steered, "sample", lambda actor, obs, greedy: steps.append(obs.keys[0, 1]) or sample(actor, obs, greedy)
    )
    still = SimpleNamespace(
        action_spec=LIBERO_ACTIONS, cameras=(), sample=lambda obs, greedy: Sample(np.zeros((len(obs.state), 2, 7)))
    )
    make_env = functools.partial(LiberoEnv, 2, ["libero_object/0"], (), max_steps=40)
    (trial,) = audit_critic(still, Preference(), make_env, tmp_path, moments=1, candidates=2, seed=1)["trials"]
    assert trial["decision"] > 0 and steps == [*range(0, 40, 2), *range(2 * trial["decision"], 40, 2)]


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
    for chunks, message in ((np.zeros((3, 2, 7)), r"shape \[3, 2, 7\]"), (np.full((3, 8, 2, 7), np.nan), "NaN")):
        policy.candidates = lambda obs, count, chunks=chunks: chunks
        with pytest.raises(UserError, match=f"Mini.candidates returned {message}"):
            Steered(policy, Preference()).sample(obs, False)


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
    with pytest.raises(UserError, match="lacks `score"):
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
    with pytest.raises(UserError, match="holds no critic"):
        QCritic.load(cloned / "checkpoint" / checkpoint.FILE)


def test_a_damaged_episode_is_named_and_the_rest_are_learned_from(trials, new_policy, tmp_path, monkeypatch):
    episodes = [Broken("torn", "torn is cut short."), *read_episodes(trials)[:12]]
    monkeypatch.setattr("vla_rl.critic.read_episodes", lambda data: episodes)
    result = train_critic(new_policy("residual"), trials, tmp_path, steps=1)
    assert result["episodes"] == 12 and result["problems"] == [{"name": "torn", "problem": "torn is cut short."}]
