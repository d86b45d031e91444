import numpy as np
import pytest
import torch

from vla_rl.policies._flow import Flow

KEYS = np.arange(10).reshape(5, 2)


def constant(x, t):
    return torch.full_like(x, -0.8)


def test_the_worked_values_of_both_methods():
    x, sde = torch.full((4, 1, 1), 0.3), Flow("sde", 4, 0.5, 1, 1)
    normal = sde.step_distribution(x, constant(x, None), torch.tensor([1, 0.75, 0.5, 0.25]), 1.0)
    assert normal.scale.flatten().tolist() == pytest.approx([0.5, 0.433013, 0.25, 0.144338], abs=1e-5)
    assert float(normal.loc[2]) == pytest.approx(0.50625)
    choice = torch.tensor([0.3, 0.6, 0.5]).view(1, 3, 1, 1)
    assert float(sde.score(constant, choice, 1.0).log_prob) == pytest.approx(0.397043, abs=1e-5)
    with torch.no_grad():
        path = 0.3 * torch.arange(1.0, 6).view(1, 5, 1, 1)  # four steps, each 0.1 past its mean
        assert float(Flow("noise", 4, 0.5, 1, 1).score(constant, path, 1.0).log_prob) == pytest.approx(4 * 0.869592)


def test_the_sde_keeps_the_models_distribution():
    """The exact flow from unit noise to a normal of mean 2 and deviation 0.5."""

    def velocity(x, t):
        t = t[:, None, None]
        return -2 + (t - (1 - t) * 0.25) / (t**2 + (1 - t) ** 2 * 0.25) * (x - 2 * (1 - t))

    def deviation(t):
        return (t**2 + (1 - t) ** 2 * 0.25) ** 0.5

    torch.manual_seed(0)
    x = 1 + deviation(0.5) * torch.randn(100_000, 1, 1)
    time = torch.full((len(x),), 0.5)
    normal = Flow("sde", 100, 2.0, 1, 1).step_distribution(x, velocity(x, time), time, 1.0)
    following = normal.sample()  # its noise alone would widen it by 6%
    assert float(following.mean()) == pytest.approx(1.02, abs=0.005)
    assert float(following.std()) == pytest.approx(deviation(0.49), rel=0.01)


@pytest.mark.parametrize("method", ["sde", "noise"])
@torch.no_grad()
def test_only_the_numbers_that_run_are_disturbed_and_scored(method):
    flow, like = Flow(method, 3, 0.5, 2, 3), torch.zeros(5, 4, 6)
    plain = flow.draw(constant, like, KEYS, 1.0, 1, True)[0]
    end, choice, log_prob = flow.draw(constant, like, KEYS, 1.0, 1, False)
    assert (end != plain).sum() == (end != plain)[:, :, :2, :3].sum() == log_prob.numel() == 30
    torch.testing.assert_close(flow.score(constant, choice[:, 0], 1.0).log_prob, log_prob)
