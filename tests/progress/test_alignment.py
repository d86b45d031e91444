import itertools

import numpy as np
import pytest
import torch

from vla_rl.progress._pairwise.alignment import posterior


@pytest.mark.parametrize("seed", range(3))
def test_the_posterior_is_the_sum_over_every_path(seed):
    frames, moments = torch.randn(2, 4, 5, generator=torch.Generator().manual_seed(seed)).double()
    costs = (frames[:, None] - moments).square().sum(2).numpy()
    costs /= costs.std(1, ddof=1).mean()
    expected = np.zeros((4, 4))
    for path in itertools.product(range(4), repeat=4):
        expected[range(4), path] += np.exp(-costs[range(4), path].sum() - np.abs(np.diff(path)).sum())
    assert posterior(frames, moments).numpy() == pytest.approx(expected / expected.sum(1, keepdims=True), abs=1e-6)


def test_an_arm_that_goes_back_loses_progress_and_one_that_stalls_gains_none():
    def pictures(places):
        return torch.exp(-(((places[:, None] - torch.linspace(0, 1, 50)) / 0.1) ** 2))

    levels = torch.linspace(0, 1, 32).double()
    path = torch.tensor(np.interp(range(32), [0, 12, 20, 31], [0, 0.7, 0.3, 0.3]))
    curve = posterior(pictures(path), pictures(levels)) @ levels
    assert curve[12] - curve[0] > 0.3 and curve[12] - curve[20] > 0.15 and abs(curve[31] - curve[24]) < 0.03
