import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu, spearmanr

from vla_rl.assess._curate import gap_weights
from vla_rl.assess._metrics import bootstrap, kendall_tau, negative_rate, voc, voc_f1
from vla_rl.progress import auroc

levels = st.lists(st.integers(0, 5), min_size=2, max_size=30).map(lambda values: np.array(values, float))


def test_worked_values():
    assert voc(np.array([10.0, 50, 40, 90, 80])) == pytest.approx(0.8)
    assert voc(np.array([0.0, 50, 50, 100])) == pytest.approx(0.948683, abs=1e-5)
    assert negative_rate(np.array([0.0, 20, 60, 50, 70])) == 0.25
    assert [voc_f1(0.83, 0.95), voc_f1(0.41, 0.47), voc_f1(1, -1)] == pytest.approx([0.885955, 0.437955, 0], abs=1e-5)
    assert gap_weights(np.array([0, 0.2, 0.1, 0.6]), 2) == pytest.approx([1.491825, 0.818731, 2.718282], abs=1e-5)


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


def test_kendalls_tau_counts_ordered_pairs():
    assert kendall_tau([(0.1, 0), (0.9, 0.5), (0.5, 1)]) == pytest.approx(1 / 3)
    assert kendall_tau([(0.1, 0), (0.2, 0), (0.5, 1)]) == pytest.approx(2 / 6**0.5)
    assert kendall_tau([(0.5, 0), (0.5, 1)]) == 0 and kendall_tau([(0.1, 1), (0.9, 1)]) is None
