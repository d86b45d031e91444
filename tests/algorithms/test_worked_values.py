"""Values that were worked out by hand from each paper's formula."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from vla_rl.algorithms._off_policy.cqn import margin_loss
from vla_rl.algorithms._off_policy.varl import MOVES, gated_cloning, right_move
from vla_rl.policies._editors import bins_of, cautious_score, centres_of
from vla_rl.preferences import _methods
from vla_rl.preferences._labellers import majority
from vla_rl.preferences._transport import carried_labels, gromov_wasserstein, sinkhorn
from vla_rl.progress._video_values import icvf_loss
from vla_rl.rewards._planned import waypoint_reward

FIRST = tensor([1.0])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (centres_of(bins_of(tensor([[0.37]])))[0, -1], 0.368),
        (margin_loss(tensor([0.5, 0.52, 0.3]), tensor([0.5]), 0.01), 0.013333),
        (cautious_score(tensor([1, 1.2, 0.8]), 10), -1),
        (cautious_score(tensor([0.7, 0.72, 0.68]), 10), 0.5),
        (icvf_loss(tensor(-5.5), tensor(-4.96), tensor(0.0)), 0.26244),
        (icvf_loss(tensor(-5.5), tensor(-4.96), tensor(-0.1)), 0.02916),
        (gated_cloning(torch.zeros(2), tensor([0.1, 0.2]), 0.5), 0),
        (gated_cloning(torch.zeros(2), tensor([1, 0.5]), 0.5), 2.951583),
        (waypoint_reward(np.array(20.0)), 0.268941),
        (_methods.disagreement(torch.stack([tensor([[0.2], [0.5], [0.8]]).logit(), torch.zeros(3, 1)], -1)), 0.244949),
        (_methods.ipl_loss(tensor([[[0.55, 0.26], [-0.05, 0.32]]]), FIRST, 0), 0.459163),
        (_methods.ipl_loss(tensor([[[0.55, 0.26], [-0.05, 0.32]]]), FIRST, 0.5), 0.518538),
        (_methods.consistency(tensor([1.0, 0]), tensor([1.0, 1])), -0.707107),
        (_methods.share_loss(tensor([0.2, 0.2, 0.2]), tensor([0.5, 0.25, 0.25])), 0.005),
        (_methods.bradley_terry(-tensor([[0.2, 0.7]]), FIRST), 0.474077),
        (majority([1.0, 0.0, 1.0], 0.8).confidence, 0.733333),
        (_methods.counterfactual_loss(tensor([0.6, 0.3]), tensor([0.2, 0.4]), tensor([True, False])), 0.523015),
        (carried_labels(tensor([[0.4, 0.1], [0.1, 0.4]]), tensor([[0, 1]]), FIRST)[0, 1], 0.941176),
        (_methods.comment_loss(tensor(0.5), tensor(-0.2)), 0.877263),
    ],
)
def test_a_worked_value(value, expected):
    assert float(value) == pytest.approx(expected, abs=3e-6)


@given(st.floats(-1, 1, width=32))
def test_zooming_ends_within_half_a_bin(edit):
    assert bins_of(tensor([[0.37]])).flatten().tolist() == [3, 2, 0]
    assert abs(centres_of(bins_of(tensor([[edit]])))[0, -1, 0] - edit) <= 1 / 125 + 1e-6


def test_votes_without_a_majority_give_no_label():
    assert majority([1.0, 0.0]).preference is None and majority([None, None, 1.0]).preference is None


def test_transport_finds_a_shuffle():
    order = [2, 0, 3, 1]
    plan = sinkhorn(1 - torch.eye(4)[order], 0.05)
    assert plan.argmax(1).tolist() == order and plan.sum(0).numpy() == pytest.approx([0.25] * 4)
    points = tensor([[0.0], [1], [3], [7]]).double()
    assert gromov_wasserstein(points[order], 5 - 2 * points).argmax(1).tolist() == order


@pytest.mark.parametrize(
    ("held", "offset", "move"),
    [(0, [0.05, -0.1, -0.3], "left"), (0, [0, 0, -0.1], "down"), (0, [0] * 3, "close"), (1, [0.1, 0, 0], "nearer")],
)
def test_the_scripted_advisor_heads_for_what_comes_next(held, offset, move):
    offsets = [0, 0, 0, *offset] if held else [*offset, 1, 1, 1]
    assert MOVES[right_move(np.array([0, held, *offsets]))] == move
