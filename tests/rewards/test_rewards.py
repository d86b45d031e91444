from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vla_rl import UserError
from vla_rl._learning._warnings import exploitation
from vla_rl.algorithms import GRPO, PPO
from vla_rl.algorithms._maths import group_advantages
from vla_rl.curriculum import Curriculum
from vla_rl.rewards import MilestoneReward, PairReward, SelfReferencedReward, ShapedReward, nearness

levels = st.lists(st.floats(0, 0.9), min_size=1, max_size=8)


class Brightness:
    """Reads progress from a frame's grey level, and calls the task done from 0.8."""

    def progress(self, clip, instruction):
        return np.where(clip.frames[:, 0, 0, 0] == 255, np.nan, clip.frames[:, 0, 0, 0] / 100)

    def success(self, clip, instruction, progress):
        return float(progress[-1] >= 0.8)


def filmed(episode, greys):
    return replace(
        episode, images={"agentview": np.array(greys, np.uint8)[:, None, None, None] * np.ones((2, 2, 3), np.uint8)}
    )


def shaped(gamma):
    reward = ShapedReward()
    reward.bind(PPO(gamma=gamma))
    return reward


def test_shaping_has_the_worked_values(make_episode):
    cut, ended = shaped(0.9)([make_episode(success, [0.1, 0.4, 0.3, 0.8]) for success in (False, True)])
    assert cut == pytest.approx([0.26, -0.13, 0.42]) and ended == pytest.approx([0.26, -0.13, -0.3 + 1])


def test_shaping_is_refused_under_grpo():
    with pytest.raises(UserError, match="cannot help GRPO"):
        ShapedReward().bind(GRPO())


@given(levels, levels, st.integers(1, 4), st.sampled_from([None, 4]))
def test_moving_back_and_forth_earns_nothing(make_episode, way, loop, laps, milestones):
    once = [0, *way, *loop, way[-1]]
    episodes = [make_episode(False, path) for path in (once, once + laps * [*loop, way[-1]])]
    for reward in (shaped(1.0), MilestoneReward(milestones=milestones)):
        short, long = reward(episodes)
        assert long.sum() == pytest.approx(short.sum(), abs=1e-9)
    short, long = (rewards @ 0.9 ** np.arange(len(rewards)) for rewards in shaped(0.9)(episodes))
    assert long <= short + 1e-9


def test_milestones_are_paid_once_and_can_be_gated(make_episode):
    won, lost = (make_episode(success, [0.1, 0.55, 0.2, 0.55, 0.8]) for success in (True, False))
    assert MilestoneReward(weight=2)([won])[0] == pytest.approx([0.9, 0, 0, 1.5])
    assert MilestoneReward(milestones=4)([lost])[0] == pytest.approx([0.5, 0, 0, 0.25])
    pair = [make_episode(success, [0, 0.1, 0.3]) for success in (True, False)]
    assert [r.sum() for gated in (True, False) for r in MilestoneReward(gated=gated)(pair)] == pytest.approx(
        [1.3, 0, 1.3, 0.3]
    )


@pytest.mark.parametrize("success", [True, False])
def test_pair_rewards_never_read_the_simulators_success(make_episode, success):
    reward = PairReward(model=Brightness())
    episode = make_episode(success, [0, 0, 0, 0, 0])
    done, undone = reward.judge([filmed(episode, greys) for greys in ([0, 20, 90, 10, 10], [0, 20, 60, 50, 70])])
    assert done.success and len(done.steps) == 2 and len(done.state) == 3 and not undone.terminal
    first, second = reward([done, undone])
    assert first == pytest.approx([0.2, 0.875 + 1]) and second == pytest.approx([0.2, 0.5, -0.25, 0.4])


def test_a_missing_score_costs_one_frame_and_an_episode_of_mostly_such_is_left_out(make_episode):
    episodes = [filmed(make_episode(False, [0, 0, 0]), g) for g in ([0, 10, 30], [0, 255, 30], [0, 255, 255])]
    whole, holed, blind = MilestoneReward(model=Brightness()).judge(episodes)
    assert whole.progress == pytest.approx([0, 0.1, 0.3])
    assert holed.progress == pytest.approx([0, 0.15, 0.3])
    assert blind is None


def test_srpo_has_the_worked_values(make_episode):
    class Position(Brightness):
        def embed(self, clip):
            return clip.frames[-1, 0, 0, :1].astype(float)

    reward = SelfReferencedReward(model=Position())
    episodes = [filmed(make_episode(grey == 50, [0, 0]), [0, grey]) for grey in (50, 49, 52, 45)]
    lonely = replace(episodes[1], task="one that never succeeds")
    scores = np.concatenate(reward(reward.judge([*episodes, lonely])))
    assert scores == pytest.approx([1, 0.595984, 0.554485, 0.004016, 0], abs=1e-5)
    assert group_advantages(scores[:4]) == pytest.approx([1.127644, 0.140199, 0.038772, -1.306616], abs=1e-5)
    assert 0.6 * nearness(np.array([7.0])) == pytest.approx([0.3])
    by_truth = SelfReferencedReward()([make_episode(end == 1, [0, end]) for end in (1, 0.2, 0.7)])
    assert by_truth[1] < 0.1 < 0.5 < by_truth[2] < by_truth[0]


def test_a_rising_reward_without_success_is_flagged():
    def rows(returns, successes):
        return [{"return": r, "sampled_success": s} for r, s in zip(returns, successes, strict=True)]

    rising = np.linspace(0.2, 0.9, 8)
    assert "exploiting" in exploitation(rows(rising, [0.2] * 8))
    assert not exploitation(rows(rising, rising)) and not exploitation(rows([0.5, 0.6] * 4, [0.2] * 8))


@pytest.mark.parametrize(
    ("rule", "temperature", "expected"),
    [
        ("hardest", 0.5, [0.605611, 0.272118, 0.122271]),
        ("middling", 0.5, [0.236656, 0.526688, 0.236656]),
        ("failures", 1, [0.6, 0.333333, 0.066667]),
    ],
)
def test_the_curriculum_draws_by_the_worked_values(rule, temperature, expected):
    curriculum, history = Curriculum(rule=rule, temperature=temperature, starts=None, window=10), {}
    assert curriculum.probabilities(np.array([0.1, 0.5, 0.9])) == pytest.approx(expected, abs=1e-5)
    for task, wins in enumerate((1, 5, 9)):
        for success in [True] * 7 + [attempt < wins for attempt in range(10)]:
            curriculum.record(history, task, success)
    drawn = curriculum.draw(history, 3, 5000, np.random.default_rng(0))
    assert np.bincount(drawn) / 5000 == pytest.approx(expected, abs=0.02)
