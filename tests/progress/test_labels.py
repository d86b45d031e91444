import numpy as np
import pytest

from vla_rl.progress._pairwise.labels import done_labels, find_keyframes, keyframe_labels, time_labels


def test_labels_stand_still_while_nothing_moves():
    frames = np.array([0, 0, 50, 100, 102, 100, 150, 200], np.uint8)[:, None, None, None] * np.ones((4, 4, 3), np.uint8)
    assert time_labels([frames], np.arange(8)) * 4 == pytest.approx([0, 0, 1, 2, 2, 2, 3, 4])
    assert time_labels([frames * 0], np.arange(8)) == pytest.approx(np.arange(8) / 7)
    np.testing.assert_equal(done_labels(np.array([0.79, 0.9, 0.96])), [0, np.nan, 1])


def test_keyframes_are_gripper_changes_and_rests():
    gripper, speed = np.repeat([-1, 1, -1], [30, 50, 20]), np.repeat([1.0, 0, 1], [55, 5, 40])
    assert find_keyframes(gripper, speed.cumsum()[:, None]) == [30, 54, 80] and find_keyframes(gripper * 0, None) == []
    assert keyframe_labels([8], np.array([0, 4, 8, 9, 10])) == pytest.approx([0, 0.25, 0.5, 0.75, 1])
