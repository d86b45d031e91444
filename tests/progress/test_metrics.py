import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu, spearmanr

from vla_rl.progress._labels import done_labels, find_keyframes, keyframe_labels, time_labels
from vla_rl.progress._metrics import auroc, bootstrap, negative_rate, step_weights, voc, voc_f1

levels = st.lists(st.integers(0, 5), min_size=2, max_size=30).map(lambda values: np.array(values, float))


def test_worked_values():
    assert voc(np.array([10.0, 50, 40, 90, 80])) == pytest.approx(0.8)
    assert voc(np.array([0.0, 50, 50, 100])) == pytest.approx(0.948683, abs=1e-5)
    assert negative_rate(np.array([0.0, 20, 60, 50, 70])) == 0.25
    assert [voc_f1(0.83, 0.95), voc_f1(0.41, 0.47), voc_f1(1, -1)] == pytest.approx([0.885955, 0.437955, 0], abs=1e-5)
    assert step_weights(np.array([0, 0.2, 0.1, 0.6]), 2) == pytest.approx([1.491825, 0.818731, 2.718282], abs=1e-5)


def test_what_is_undefined_is_none():
    assert voc(np.array([0, 1, np.nan, np.nan, np.nan])) is None and voc(
        np.array([0, np.nan, 0.5, 1])
    ) == pytest.approx(1)
    assert auroc(np.ones(3), np.ones(3)) is None and voc_f1(None, 1) is None and bootstrap([])["value"] is None


@given(levels)
def test_voc_is_spearmans(values):
    assert voc(values) == (pytest.approx(spearmanr(values, range(len(values)))[0]) if np.ptp(values) else None)


@given(levels, levels)
def test_auroc_is_the_mann_whitney_share(good, bad):
    expected = mannwhitneyu(good, bad, method="asymptotic").statistic / (len(good) * len(bad))
    assert auroc(np.r_[good, bad], np.arange(len(good) + len(bad)) < len(good)) == pytest.approx(expected)


def test_the_bootstrap_agrees_with_the_normal_interval():
    values = np.random.default_rng(0).normal(size=200)
    half = 1.96 * values.std() / 200**0.5
    assert bootstrap(values.tolist())["interval"] == pytest.approx(values.mean() + np.array([-half, half]), abs=0.015)


def test_labels_stand_still_while_nothing_moves():
    frames = np.array([0, 0, 50, 100, 102, 100, 150, 200], np.uint8)[:, None, None, None] * np.ones((4, 4, 3), np.uint8)
    assert time_labels([frames], np.arange(8)) * 4 == pytest.approx([0, 0, 1, 2, 2, 2, 3, 4])
    assert time_labels([frames * 0], np.arange(8)) == pytest.approx(np.arange(8) / 7)
    np.testing.assert_equal(done_labels(np.array([0.79, 0.9, 0.96])), [0, np.nan, 1])


def test_keyframes_are_gripper_changes_and_rests():
    gripper, speed = np.repeat([-1, 1, -1], [30, 50, 20]), np.repeat([1.0, 0, 1], [55, 5, 40])
    assert find_keyframes(gripper, speed.cumsum()[:, None]) == [30, 54, 80] and find_keyframes(gripper * 0, None) == []
    assert keyframe_labels([8], np.array([0, 4, 8, 9, 10])) == pytest.approx([0, 0.25, 0.5, 0.75, 1])
