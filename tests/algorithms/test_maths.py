import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vla_rl.algorithms._maths import (
    advantages_by_stage,
    advantages_to_go,
    clipped_loss,
    gae,
    group_advantages,
    loss_weights,
    pool_log_ratios,
)

numbers = st.floats(-5, 5)


def test_gae_at_a_terminal_end_and_at_a_time_limit():
    values = np.array([0.5, 0.6, 0.7, 0.8])
    assert gae(np.array([0, 0, 1.0]), values, True, 0.99, 0.95) == pytest.approx([0.446829, 0.37515, 0.3], abs=1e-6)
    assert gae(np.zeros(3), values, False, 0.99, 0.95) == pytest.approx([0.262844, 0.179526, 0.092], abs=1e-6)


@given(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=20), numbers, st.booleans(), st.floats(0, 1))
def test_gae_with_lambda_one_is_the_discounted_return_less_the_value(steps, last, terminal, gamma):
    rewards, values = np.array(steps).T
    payments = [*rewards, 0 if terminal else last]
    returns = [sum(gamma**k * payment for k, payment in enumerate(payments[t:])) for t in range(len(steps))]
    assert gae(rewards, np.r_[values, last], terminal, gamma, 1) == pytest.approx(returns - values, abs=1e-9)


def test_group_advantages_use_the_sample_deviation():
    assert group_advantages(np.array([1.0, 0, 0, 0])) == pytest.approx([1.499997, *[-0.499999] * 3], abs=1e-6)
    assert group_advantages(np.array([1.0, 1, 0, 0])) == pytest.approx([0.866024] * 2 + [-0.866024] * 2, abs=1e-6)


@pytest.mark.parametrize(
    ("ratio", "advantage", "dual", "loss"),
    [
        (1.5, 1, None, -1.28),
        (0.5, 1, None, -0.5),
        (0.5, -1, None, 0.8),
        (5, -1, None, 5),
        (5, -1, 3, 3),
        (1.5, 1, 3, -1.28),
    ],
)
def test_the_clipped_loss(ratio, advantage, dual, loss):
    assert clipped_loss(torch.tensor(float(ratio)), torch.tensor(float(advantage)), 0.2, 0.28, dual) == pytest.approx(
        loss
    )


@pytest.mark.parametrize(
    ("level", "ratio", "units"), [("token", 1.010050, 56), ("action", 1.072508, 8), ("chunk", 1.750673, 1)]
)
def test_ratio_levels(level, ratio, units):
    pooled, mask = pool_log_ratios(torch.full((1, 8, 7), 0.01), torch.ones(1, 8, dtype=torch.bool), level)
    assert pooled.exp()[mask].tolist() == pytest.approx([ratio] * units, abs=1e-6)


@pytest.mark.parametrize("level", ["token", "action", "chunk"])
def test_actions_after_the_end_do_not_count(level):
    log_ratios = torch.full((1, 8, 7), 0.01)
    log_ratios[:, 3:] = torch.nan
    pooled, mask = pool_log_ratios(log_ratios, torch.arange(8)[None] < 3, level)
    assert pooled.sum() == pytest.approx(0.21) and mask.sum() == {"token": 21, "action": 3, "chunk": 1}[level]


@pytest.mark.parametrize(("normalised", "mean"), [(False, 2.333333), (True, 2.0)])
def test_length_normalisation(normalised, mean):
    losses, mask = torch.tensor([[1.0, 1, 9, 9], [3, 3, 3, 3]]), torch.tensor([[True, True, False, False], [True] * 4])
    assert (losses * loss_weights(mask, torch.tensor([0, 1]), normalised)).sum() == pytest.approx(mean)


def test_reward_to_go_credits_only_the_decisions_before_a_reward():
    early, none = advantages_to_go([np.array([0, 1.0, 0]), np.zeros(4)])
    assert early == pytest.approx([0.707106, 0.707106, 0], abs=1e-5)
    assert none == pytest.approx([-0.707106, -0.707106, 0, 0], abs=1e-5)
    outcomes = advantages_to_go([np.array([0, 1.0]), np.zeros(3), np.zeros(4), np.zeros(1)])
    assert np.concatenate(outcomes) == pytest.approx([1.499997] * 2 + [-0.499999] * 8, abs=1e-5)


def test_credit_goes_to_the_stage_that_earned_it():
    """Four episodes complete 2, 1, 1 and 0 of two stages."""
    rewards = [[0, 0.5, 0, 1.5], [0.5, 0, 0], [0, 0, 0.5, 0], [0, 0]]
    passed, failed, finished, stuck = 0.499999, -1.499997, 1.154699, -0.577349
    expected = [[passed, passed, finished, finished], [passed, stuck, stuck], [passed] * 3 + [stuck], [failed] * 2]
    for found, wanted in zip(advantages_by_stage(list(map(np.array, rewards))), expected, strict=True):
        assert found == pytest.approx(wanted, abs=1e-6)


@given(st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=2, max_size=8))
def test_with_outcomes_alone_there_is_one_stage(episodes):
    rewards = [np.r_[np.zeros(length - 1), success] for length, success in episodes]
    expected = group_advantages(np.array([earned.sum() for earned in rewards]))
    for found, wanted in zip(advantages_by_stage(rewards), expected, strict=True):
        assert found == pytest.approx(np.full(len(found), wanted))
