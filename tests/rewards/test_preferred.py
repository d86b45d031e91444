"""`reward=pebble`, on episodes in which a block ends further right or less so."""

from dataclasses import replace

import numpy as np
import pytest

from vla_rl import UserError
from vla_rl.rewards import PreferenceReward


@pytest.fixture
def pushed(make_episode):
    def make(place):
        progress = [0, place / 2, place, place]
        frames = np.full((4, 64, 64, 3), 40, np.uint8)
        for frame, share in zip(frames, progress, strict=True):
            frame[24:40, round(48 * share) : round(48 * share) + 16] = 230
        return replace(make_episode(place == 1, progress), images={"main": frames})

    return make


def test_only_the_best_endings_are_paid_and_a_better_one_takes_their_pay(pushed):
    reward = PreferenceReward()
    first = reward.judge([pushed(place) for place in (0.1, 0.2, 0.5, 0.5, 0.5)])
    assert not np.any(reward(first))
    reward.update(first)
    paid = np.array(reward(first))
    assert not paid[:, :-1].any() and paid[:2, -1].max() < 0.1 and paid[2:, -1] == pytest.approx(0.5, abs=0.01)

    later = reward.judge([pushed(place) for place in (0.3, 1, 1, 1)])
    assert not any(episode.success for episode in later)
    reward.update(later)
    assert np.max(reward(first)) < 0.1 and reward(later)[-1][-1] == pytest.approx(0.5, abs=0.01)


def test_labels_stop_at_their_limit_and_several_tasks_are_refused(pushed):
    reward = PreferenceReward(labels=4, max_labels=6)
    episodes = reward.judge([pushed(place) for place in (0.1, 0.4, 0.7, 1)])
    assert [reward.update(episodes)["labels"] for _ in range(3)] == [4, 6, 6]
    with pytest.raises(UserError, match="one task"):
        reward.judge([pushed(1), replace(pushed(1), task="another")])
