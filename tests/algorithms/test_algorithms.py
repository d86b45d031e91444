"""Both algorithms on a one-step task with a known best action."""

import numpy as np
import psutil
import pytest
import torch

from vla_rl import UserError
from vla_rl.algorithms import GRPO, PPO
from vla_rl.policies import Mini
from vla_rl.rewards import SuccessReward
from vla_rl.types import Episode, EpisodeSpec, Observation

HEADS = ["token", "gaussian", "residual"]


def new_policy(head):
    torch.manual_seed(0)
    return Mini(
        ["go"], cameras=["wrist"], image_size=16, head=head, horizon=2, width=32, _text_vectors=torch.ones(1, 4)
    )


def observe(count, rng):
    keys = rng.integers(2**62, size=(count, 2))
    return Observation(
        {"wrist": np.zeros((count, 16, 16, 3), np.uint8)}, np.zeros((count, 8), np.float32), ["go"] * count, keys
    )


def episode(success, progress=(0, 0), **fields):
    moments = len(progress)
    fields = {"actions": None, "trace": {}, "log_prob": None, "steps": np.full(moments - 1, 2)} | fields
    fields.setdefault("costs", np.zeros(moments - 1))
    truth = {
        "state": np.zeros((moments, 8)),
        "privileged": np.zeros((moments, 8)),
        "progress": np.array(progress, float),
    }
    return Episode(EpisodeSpec(0, 0), "task", "go", success, False, images={}, **truth, **fields)


def iterate(algorithm, policy, iterations, succeeds=lambda chunk: chunk[:, 0].mean() > 0.1):
    """Returns each iteration's metrics, and the outcomes of all episodes."""
    rng, outcomes = np.random.default_rng(0), []

    def run(starts, repeats):
        sample = policy.sample(observe(starts * repeats, rng), greedy=False)
        outcomes.extend(bool(succeeds(chunk)) for chunk in sample.actions)
        episodes = [
            episode(
                success,
                trace={name: values[[row]] for name, values in sample.trace.items()},
                log_prob=sample.log_prob[[row]],
            )
            for row, success in enumerate(outcomes[-starts * repeats :])
        ]
        return list(zip(episodes, SuccessReward()(episodes), strict=True))

    algorithm._bind(policy, 16)
    return [algorithm._iterate(run, index + 1, rng) for index in range(iterations)], outcomes


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("ratio", ["token", "action", "chunk"])
@pytest.mark.parametrize("kind", [GRPO, lambda **settings: PPO(critic_warmup=0, **settings)])
def test_at_learning_rate_zero_every_ratio_is_one(kind, ratio, head):
    algorithm = kind(learning_rate=0, ratio=ratio, temperature=1.6, minibatch_size=13)
    (metrics,), _ = iterate(algorithm, new_policy(head), 1)
    assert metrics["ratio_gap"] < 1e-4 and metrics["kl"] < 1e-6 and metrics["clipped"] == 0 and metrics["updates"] > 4


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("kind", [GRPO, PPO])
def test_the_rewarded_action_becomes_likelier(kind, head):
    policy = new_policy(head)
    bar = np.percentile(policy.sample(observe(200, np.random.default_rng(1)), False).actions[..., 0].mean(1), 70)
    _, outcomes = iterate(kind(learning_rate=3e-3), policy, 16, lambda chunk: chunk[:, 0].mean() > bar)
    assert np.mean(outcomes[:32]) < 0.5 and np.mean(outcomes[-128:]) > 0.6


def test_the_policy_waits_for_the_critic():
    policy = new_policy("gaussian")
    metrics, _ = iterate(PPO(critic_warmup=2), policy, 2)
    assert all("updates" not in entry and entry["value_loss"] < 0.3 for entry in metrics)
    torch.testing.assert_close(policy.state_dict(), new_policy("gaussian").state_dict(), rtol=0, atol=0)


def test_a_large_step_stops_the_update():
    def updates(max_kl):
        return iterate(GRPO(learning_rate=0.05, epochs=10, max_kl=max_kl), new_policy("gaussian"), 1)[0][0]["updates"]

    assert updates(0.01) == 1 and updates(None) == 10


def test_groups_without_variance_are_drawn_again_a_bounded_number_of_times():
    (metrics,), outcomes = iterate(
        GRPO(groups=2, group_size=4, sampling_rounds=3), new_policy("token"), 1, lambda chunk: False
    )
    assert metrics == {"signal": 0} and len(outcomes) == 24
    (metrics,), outcomes = iterate(GRPO(groups=6, group_size=2, sampling_rounds=99), new_policy("token"), 1)
    assert np.sum(np.diff(np.reshape(outcomes, (-1, 2)))) == 6 and len(outcomes) > 12


def test_an_entropy_bonus_widens_the_policy():
    def entropy(bonus):
        policy = new_policy("residual")
        iterate(GRPO(learning_rate=0.01, entropy_bonus=bonus), policy, 1)
        return policy.head.log_deviation.mean().item()

    assert entropy(10) > entropy(0) + 0.005


def test_the_residual_head_leaves_the_cloned_chunk_alone():
    policy, fresh = new_policy("residual"), new_policy("residual").state_dict()
    iterate(GRPO(), policy, 2)
    changed = {name.split(".")[1] for name, value in policy.state_dict().items() if not value.equal(fresh[name])}
    assert changed == {"offset", "log_deviation"}


def test_memory_is_flat_over_a_hundred_updates():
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
