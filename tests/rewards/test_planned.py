from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vla_rl import UserError
from vla_rl.rewards import StagedReward, WaypointReward
from vla_rl.rewards._expressions import evaluate

VALUES = {"hand": np.array([[0, 0, 0], [0.3, 0.4, 1.2]]), "cup": np.zeros((2, 3))}
PLAN = "task: go\nreach | 1 - distance(hand, cup) | distance(hand, cup) < 0.1\nlift | height(cup) | height(cup) >= 1\n"


@pytest.fixture
def episode(make_episode):
    """The hand comes to the cup, leaves, and lifts it half way."""
    hand = np.array([[1, 0, 0], [0.5, 0, 0], [0, 0, 0], [0.5, 0, 0], [0, 0, 0.5]])
    cup = np.array([[0, 0, height, 1, 0, 0, 0] for height in (0, 0, 0, 0, 0.5)])
    return replace(make_episode(False, [0] * 5), state=hand, objects={"cup": cup})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("distance(hand, cup)", [0, 1.3]),
        (" horizontal(hand, start(hand)) * 2 - -1", [1, 2]),
        ("height(hand) > 1 and not 2 < 1 or 0", [0, 1]),
        ("closeness(height(hand), 1.2)", [1, 1 - np.tanh(1)]),
        ("max(min(3, 2), abs(-1)) / 4", [0.5, 0.5]),
        ("0 / 0", [0, 0]),
    ],
)
def test_expressions(text, expected):
    assert evaluate(text, VALUES) == pytest.approx(expected)


@pytest.mark.parametrize(
    "text",
    [
        *("__import__('os').getcwd()", "hand.T", "hand[0]", "9 ** 9 ** 9", "'a'", "(lambda: 1)()", "hand", "hand + 1"),
        *("distance(hand)", "height(1)", "plate", "1 < 2 < 3", "-" * 20 + "1", "1 + " * 200 + "1", "", "min(*hand)"),
    ],
)
def test_what_is_not_of_the_language_is_refused(text):
    with pytest.raises(ValueError, match=r"\w+"):
        evaluate(text, VALUES)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*"()+-*/<,10. ", "hand", "cup", "distance(", "height(", "start(", " not ", " or "])))
def test_any_text_gives_finite_numbers_or_a_message(words):
    try:
        result = evaluate("".join(words), VALUES)
    except ValueError:
        return
    assert result.shape == (2,) and np.isfinite(result).all()


@pytest.mark.parametrize(
    "text", [PLAN, "\ufeff# mine\r\n\r\n" + PLAN.replace("task", "Task").replace("\n", "\r\n\r\n")]
)
def test_stages_are_passed_for_good_and_paid_once(text, episode, tmp_path):
    (tmp_path / "plan.txt").write_text(text)
    reward = StagedReward(plan=tmp_path / "plan.txt")
    (judged,) = reward.judge([episode])
    assert judged.progress == pytest.approx([0, 0.25, 0.5, 0.5, 0.75])
    assert reward([judged])[0] == pytest.approx([0.25, 0.25, 0, 0.25])


def test_waypoints_stay_where_the_object_began(episode, tmp_path):
    (tmp_path / "plan.txt").write_text("task: go\ncup | 0\ncup | 0.5")
    (judged,) = WaypointReward(plan=tmp_path / "plan.txt").judge([episode])
    assert judged.progress == pytest.approx([0, 0, 0.5, 0.5, 1], abs=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a | 1 | 1", "Line 1 .* no task"),
        (PLAN + PLAN, "Line 4 .* second plan"),
        ("task: go\na | 1", "name | nearness | done"),
        ("task: go\na | height(mug) | 1", "no mug. The names are: hand, cup"),
        ("# vla-rl plan, format 12\n", "later format"),
    ],
)
def test_a_faulty_file_is_told_why(text, message, episode, tmp_path):
    (tmp_path / "plan.txt").write_text(text)
    with pytest.raises(UserError, match=message.replace("|", r"\|")):
        StagedReward(plan=tmp_path / "plan.txt").judge([episode])
