"""Both algorithms on a one-step task with a known best action."""

from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from vla_rl import UserError
from vla_rl.algorithms import GRPO, PPO
from vla_rl.algorithms._constraint import CostConstraint
from vla_rl.algorithms._maths import adaptive_lambda, value_loss
from vla_rl.rewards import SuccessReward
from vla_rl.types import RunInfo, ScoredEpisode

HEADS = ["token", "gaussian", "residual"]


@pytest.fixture
def iterate(observe, make_episode):
    def iterate(
        algorithm,
        policy,
        iterations,
        succeeds=lambda chunk: chunk[:, 0].mean() > 0.1,
        cost=lambda chunk: 0.0,
        **run_info,
    ):
        """Returns each iteration's metrics, and the outcomes of all episodes."""
        rng, outcomes = np.random.default_rng(0), []

        def draw(starts, repeats=1):
            sample = policy.sample(observe(starts * repeats, rng), greedy=False)
            outcomes.extend(bool(succeeds(chunk)) for chunk in sample.actions)
            episodes = [
                make_episode(
                    success,
                    trace={name: values[[row]] for name, values in sample.trace.items()},
                    log_prob=sample.log_prob[[row]],
                    costs=np.array([cost(sample.actions[row])], float),
                )
                for row, success in enumerate(outcomes[-starts * repeats :])
            ]
            scored = list(map(ScoredEpisode, episodes, SuccessReward()(episodes)))
            return [scored[first : first + repeats] for first in range(0, len(scored), repeats)]

        algorithm.setup(policy, RunInfo(privileged_size=8, **run_info))
        sources = [SimpleNamespace(draw=draw, iteration=index + 1, rng=rng) for index in range(iterations)]
        return [algorithm.iterate(source) for source in sources], outcomes

    return iterate


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("ratio", ["token", "action", "chunk"])
@pytest.mark.parametrize("kind", [GRPO, lambda **settings: PPO(critic_warmup=0, **settings)])
def test_at_learning_rate_zero_every_ratio_is_one(kind, ratio, head, iterate, new_policy):
    algorithm = kind(learning_rate=0, ratio=ratio, temperature=1.6, minibatch_size=13)
    (metrics,), _ = iterate(algorithm, new_policy(head), 1)
    assert metrics["ratio_gap"] < 1e-4 and metrics["kl"] < 1e-6 and metrics["clipped"] == 0 and metrics["updates"] > 4


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("kind", [GRPO, PPO])
def test_the_rewarded_action_becomes_likelier(kind, head, iterate, new_policy, observe):
    policy = new_policy(head)
    bar = np.percentile(policy.sample(observe(200, np.random.default_rng(1)), False).actions[..., 0].mean(1), 70)
    _, outcomes = iterate(kind(learning_rate=3e-3), policy, 16, lambda chunk: chunk[:, 0].mean() > bar)
    assert np.mean(outcomes[:32]) < 0.5 and np.mean(outcomes[-128:]) > 0.6


def test_the_policy_waits_for_the_critic(iterate, new_policy):
    policy = new_policy("gaussian")
    metrics, _ = iterate(PPO(critic_warmup=2), policy, 2)
    assert all("updates" not in entry and entry["value_loss"] < 0.3 for entry in metrics)
    torch.testing.assert_close(policy.state_dict(), new_policy("gaussian").state_dict(), rtol=0, atol=0)


def test_a_large_step_stops_the_update(iterate, new_policy):
    def updates(max_kl):
        return iterate(GRPO(learning_rate=0.05, epochs=10, max_kl=max_kl), new_policy("gaussian"), 1)[0][0]["updates"]

    assert updates(0.01) == 1 and updates(None) == 10


def test_groups_without_variance_are_drawn_again_a_bounded_number_of_times(iterate, new_policy):
    (metrics,), outcomes = iterate(
        GRPO(groups=2, group_size=4, sampling_rounds=3), new_policy("token"), 1, lambda chunk: False
    )
    assert metrics == {"signal": 0} and len(outcomes) == 24
    (metrics,), outcomes = iterate(GRPO(groups=6, group_size=2, sampling_rounds=99), new_policy("token"), 1)
    assert np.sum(np.diff(np.reshape(outcomes, (-1, 2)))) == 6 and len(outcomes) > 12


@pytest.mark.parametrize(("best", "useful"), [(0.34, False), (0.36, True)])
def test_returns_within_the_least_spread_count_as_equal(make_episode, best, useful):
    group = [ScoredEpisode(make_episode(False), np.array([earned])) for earned in (0.1, 0.2, best)]
    assert GRPO().is_useful(group) and GRPO(min_spread=0.25).is_useful(group) == useful


def test_a_group_that_is_kept_for_its_costs_learns_nothing_from_noisy_returns(iterate, new_policy):
    def learned(succeeds):
        policy = new_policy("residual")
        iterate(GRPO(min_spread=2, cost_limit=0), policy, 2, succeeds, cost=lambda chunk: float(chunk[0, 1] > 0))
        return policy.head.offset[2].bias

    assert learned(lambda chunk: False).any()
    assert learned(lambda chunk: chunk[0, 0] > 0).equal(learned(lambda chunk: False))


def test_an_entropy_bonus_widens_the_policy(iterate, new_policy):
    def entropy(bonus):
        policy = new_policy("residual")
        iterate(GRPO(learning_rate=0.01, entropy_bonus=bonus), policy, 1)
        return policy.head.log_deviation.mean().item()

    assert entropy(10) > entropy(0) + 0.005


def test_the_residual_head_leaves_the_cloned_chunk_alone(iterate, new_policy):
    policy, fresh = new_policy("residual"), new_policy("residual").state_dict()
    iterate(GRPO(), policy, 2)
    changed = {name.split(".")[1] for name, value in policy.state_dict().items() if not value.equal(fresh[name])}
    assert changed == {"offset", "log_deviation"}


def test_memory_is_flat_over_a_hundred_updates(iterate, new_policy):
    resident = []

    def succeeds(chunk):
        resident.append(psutil.Process().memory_info().rss)
        return chunk[0, 0] > 0

    iterate(PPO(episodes=16, learning_rate=0), new_policy("gaussian"), 110, succeeds)
    assert resident[-1] - resident[10 * 16] < 3e6


@pytest.mark.parametrize(
    "settings", [{"group_size": 1}, {"ratio": "word"}, {"temperature": 0}, {"learning_rate": "fast"}, {"epochs": 1.5}]
)
def test_bad_settings(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        GRPO(**settings)


@pytest.mark.parametrize("kind", [GRPO, PPO])
def test_a_cost_limit_lowers_cost_and_keeps_success(kind, iterate, new_policy, observe):
    def final(limit):
        policy = new_policy("residual")
        x, y = policy.sample(observe(1, np.random.default_rng(0)), True).actions[0].mean(0)[:2]
        outcomes = {
            "succeeds": lambda chunk: chunk[:, 0].mean() > x,
            "cost": lambda chunk: 4 * (chunk[:, 1].mean() > y - 0.1),
        }
        metrics, successes = iterate(kind(learning_rate=3e-3, cost_limit=limit), policy, 16, **outcomes)
        chunks = policy.sample(observe(300, np.random.default_rng(1)), False).actions
        return metrics, np.mean(successes[-128:]), np.mean(list(map(outcomes["cost"], chunks)))

    (_, _, free), (metrics, success, cost) = final(None), final(0.3)
    assert cost < free / 2 and success > 0.75 and metrics[3]["multiplier"] > metrics[0]["multiplier"] > 0


def test_the_multiplier_has_the_worked_values():
    constraint = CostConstraint(limit=2.31, rate=PPO().multiplier_rate)
    constraint.multiplier.fill_(0.5)
    assert constraint.adjust([4.31]) == pytest.approx(0.57)
    assert constraint.combine([1.0], [2.0]) == pytest.approx([-0.089172], abs=1e-5)


def test_length_adaptive_lambda_and_the_clipped_value_loss():
    assert [adaptive_lambda(n, 0.05, -9) for n in (10, 20, 64, 512)] == pytest.approx(
        [-1, 0, 0.6875, 0.960938], abs=1e-5
    )
    assert adaptive_lambda(20, 0.05, 0.8) == adaptive_lambda(512, None, 0.8) == 0.8
    assert value_loss(*torch.tensor([[0.9], [1.0], [0.0]]), 0.2) == pytest.approx(0.64)


def test_a_histogram_critic_learns_the_success_rate(iterate, new_policy):
    algorithm = PPO(value_bins=51, critic_warmup=99, gamma=0)
    _, outcomes = iterate(algorithm, new_policy("gaussian"), 25)
    assert algorithm._modules["critic"](torch.zeros(1, 17)).item() == pytest.approx(np.mean(outcomes[-64:]), abs=0.1)


def test_imitation_pulls_the_policy_where_no_advantage_does(iterate, new_policy, observe):
    def drift(demonstrated=None, **settings):
        """Clipped at 0, the surrogate has no gradient after the first step."""
        policy, obs = new_policy("residual"), observe(4, np.random.default_rng(0))
        before = policy.sample(obs, True).actions[..., 0].mean()
        algorithm = GRPO(learning_rate=3e-3, clip_low=0, clip_high=0, max_kl=None, **settings)
        wanted = np.full((4, 2, 7), demonstrated, np.float32)

        def losses(rng):
            yield policy.loss_on_inputs(policy.prepare_inputs(obs), wanted, True).mean()

        iterate(algorithm, policy, 4, lambda chunk: chunk[:, 0].mean() > before + 0.2, imitation_losses=losses)
        return policy.sample(obs, True).actions[..., 0].mean() - before

    plain = drift()
    assert drift(self_imitation=50) > plain + 0.1 and drift(-1.0, imitation=500) < -0.2


def test_under_a_cost_limit_ppo_learns_nothing_from_no_reward_and_no_cost(iterate, new_policy):
    policy = new_policy("gaussian")
    (metrics,), _ = iterate(PPO(cost_limit=0.1, critic_warmup=0), policy, 1, lambda chunk: False)
    assert metrics["signal"] == 0 and "updates" not in metrics
    torch.testing.assert_close(policy.state_dict(), new_policy("gaussian").state_dict(), rtol=0, atol=0)


def test_a_cost_that_never_occurs_adds_no_noise_to_the_advantages(iterate, new_policy):
    class Watched(PPO):
        def update(self, episodes, advantages, rng):
            self.seen = np.concatenate(advantages)
            return {}

    limited = Watched(cost_limit=0, critic_warmup=0)
    free = Watched(critic_warmup=0)
    for algorithm in (limited, free):
        iterate(algorithm, new_policy("gaussian"), 1)
    assert limited.seen == pytest.approx(free.seen / 1.001, abs=1e-6)  # the multiplier starts at 0.001


def test_an_episode_from_earlier_weights_counts_by_its_importance(new_policy, observe, make_episode):
    def gradient_norm(lag):
        """`lag` is how much likelier the draw is now than it was, as a log-ratio for the chunk."""
        policy = new_policy("gaussian")
        sample = policy.sample(observe(1, np.random.default_rng(0)), False)
        episode = make_episode(True, trace=sample.trace, log_prob=sample.log_prob - lag / sample.log_prob.size)
        algorithm = GRPO(epochs=1)
        algorithm.setup(policy, RunInfo(lagging=True))
        metrics = algorithm.update([episode], [np.ones(1)], np.random.default_rng(0))
        assert metrics["clipped"] == 0
        return metrics["grad_norm"]

    fresh = gradient_norm(0)
    assert [gradient_norm(lag) / fresh for lag in (-1, 0.5, 3)] == pytest.approx([0.367879, 1.648721, 2], rel=1e-4)


def test_the_value_network_sees_what_only_the_features_show_and_needs_no_truth(new_policy, make_episode):
    """Episodes are alike but for their features, which decide the outcome. The true progress is NaN."""

    def explained_variance(**settings):
        episodes = [make_episode(won, [np.nan] * 2, features=np.full((2, 3), float(won))) for won in (True, False) * 8]
        groups = [[ScoredEpisode(*pair)] for pair in zip(episodes, SuccessReward()(episodes), strict=True)]
        algorithm = PPO(critic_warmup=99, gamma=0, value_privileged=False, **settings)
        algorithm.setup(new_policy("gaussian"), RunInfo(privileged_size=8, feature_size=3))
        source = SimpleNamespace(draw=lambda starts: groups, iteration=1, rng=np.random.default_rng(0))
        return [algorithm.iterate(source) for _ in range(5)][-1]["explained_variance"]

    assert explained_variance() > 0.9
    assert explained_variance(value_features=False) == pytest.approx(0, abs=1e-3)


def test_the_step_that_the_kl_limit_rejects_leaves_no_gradient(iterate, new_policy):
    policy = new_policy("gaussian")
    (metrics,), _ = iterate(GRPO(learning_rate=0.05, max_kl=0.01), policy, 1)
    assert metrics["updates"] == 1
    assert all(parameter.grad is None for parameter in policy.rl_parameters())


def test_the_kl_penalty_holds_the_policy_near_its_start(iterate, new_policy, observe):
    obs = observe(2000, np.random.default_rng(1))

    def divergence(policy):
        sample = policy.sample(obs, False)
        return (sample.log_prob - new_policy("gaussian").score(sample.trace).log_prob.detach().numpy()).mean()

    free = new_policy("gaussian")
    held = new_policy("gaussian")
    iterate(GRPO(learning_rate=1e-3, max_kl=None), free, 4)
    iterate(GRPO(learning_rate=1e-3, max_kl=None, kl_penalty=100), held, 4)
    assert divergence(held) < divergence(free) / 4


def test_the_kl_from_the_start_has_its_closed_form(new_policy, observe, make_episode):
    policy = new_policy("gaussian")
    algorithm = GRPO(learning_rate=0, kl_penalty=1, epochs=1, minibatch_size=2000)
    algorithm.setup(policy, RunInfo())
    policy.head.log_deviation.data += 0.2
    sample = policy.sample(observe(2000, np.random.default_rng(0)), False)
    episode = make_episode(True, [0] * 2001, trace=sample.trace, log_prob=sample.log_prob)
    metrics = algorithm.update([episode], [np.zeros(2000)], np.random.default_rng(0))
    assert metrics["reference_kl"] == pytest.approx(np.expm1(0.4) / 2 - 0.2, rel=0.05)  # of two Gaussians
    assert metrics["ratio_gap"] < 1e-4  # so the policy got its own weights back


def test_an_added_loss_is_followed_whatever_the_microbatch(iterate, new_policy):
    class Narrowing(GRPO):
        def extra_loss(self, decisions):
            return 100 * decisions.entropy.mean((1, 2))

    def deviation(algorithm):
        policy = new_policy("residual")
        (metrics,), _ = iterate(algorithm, policy, 1)
        return policy.head.log_deviation.mean().item(), metrics["grad_norm"]

    plain = deviation(GRPO(learning_rate=0.01))
    whole = deviation(Narrowing(learning_rate=0.01))
    assert whole[0] < plain[0] - 0.005
    assert deviation(Narrowing(learning_rate=0.01, microbatch_size=5)) == pytest.approx(whole, rel=1e-3)


def test_a_minibatch_of_whole_episodes_takes_one_step_for_each(new_policy, observe, make_episode):
    policy = new_policy("gaussian")
    samples = [policy.sample(observe(5, np.random.default_rng(seed)), False) for seed in range(8)]
    episodes = [make_episode(True, [0] * 6, trace=each.trace, log_prob=each.log_prob) for each in samples]
    algorithm = GRPO(epochs=1, max_kl=None, minibatch_size=2, minibatch_episodes=4)
    algorithm.setup(policy, RunInfo())
    assert algorithm.update(episodes, [np.ones(5)] * 8, np.random.default_rng(0))["updates"] == 2


def test_running_out_of_memory_lowers_the_microbatch_and_changes_no_number(iterate, new_policy, monkeypatch):
    def trained(room):
        policy = new_policy("gaussian")
        score = policy.score

        def cramped(trace):
            if len(trace["choice"]) > room:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return score(trace)

        monkeypatch.setattr(policy, "score", cramped)
        algorithm = GRPO(epochs=1, kl_penalty=0.1)
        (metrics,), _ = iterate(algorithm, policy, 1)
        return algorithm.rows_per_pass, metrics["grad_norm"]

    size, gradient = trained(room=10)
    assert 5 <= size <= 10
    assert trained(room=1000) == (None, pytest.approx(gradient, rel=1e-4))
    with pytest.raises(UserError, match="on a single row"):
        trained(room=0)
