"""A plain torch module, with no more members than the protocol asks for, learns from demonstrations."""

import numpy as np
import pytest
import torch
from torch import nn

from vla_rl import UserError
from vla_rl._imitation import demonstrations
from vla_rl.checkpoint import load_policy
from vla_rl.data import LeRobotWriter, read_episodes
from vla_rl.demos import record_demos
from vla_rl.sft import sft
from vla_rl.steering import Steered
from vla_rl.types import LIBERO_ACTIONS, Observation, Sample


class Linear(nn.Module):
    """It reads no camera, and does not say how long its chunks are."""

    action_spec, cameras = LIBERO_ACTIONS, ()

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 2 * 7)
        nn.init.zeros_(self.layer.weight)
        nn.init.zeros_(self.layer.bias)

    def forward(self, obs):
        return self.layer(torch.as_tensor(obs.state)).view(-1, 2, 7)

    def sample(self, obs, greedy):
        noise = np.array([np.random.default_rng(key).normal(0, 0.1, (2, 7)) for key in obs.keys.tolist()])
        return Sample(self(obs).detach().numpy() + (0 if greedy else noise))

    def imitation_loss(self, obs, actions):
        return (self(obs) - torch.as_tensor(actions)).square()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The action is half of the state."""
    root = tmp_path_factory.mktemp("halves")
    writer = LeRobotWriter(root, LIBERO_ACTIONS, {"tasks": ["libero_object/0"]})
    for value in (-1.0, 1.0):
        state = np.full((4, 8), value, np.float32)
        writer.add(
            "go", {"observation.state": state, "action": state[:, :7] / 2}, {"wrist": np.zeros((4, 16, 16, 3), "u1")}
        )
    writer.close()
    return root


def test_it_is_cloned_saved_and_steered(data, tmp_path):
    policy = Linear()
    sft(data, tmp_path, policy=policy, steps=60, learning_rate=0.02)
    loaded = load_policy(tmp_path, policy_class=Linear)
    obs = Observation({}, np.full((1, 8), -1, np.float32), ["go"], np.zeros((1, 2), np.int64))
    np.testing.assert_allclose(loaded.sample(obs, True).actions, -0.5, atol=0.03)
    assert loaded.layer.weight.equal(policy.layer.weight) and loaded.trained_on == {"tasks": ["libero_object/0"]}
    assert Steered(loaded, None).sample(obs, True).actions.shape == (1, 2, 7)


def test_beside_rl_its_loss_is_the_mean_in_parts_of_the_present_size(data, tmp_path):
    sizes = iter([None, 16])
    with demonstrations(data, Linear(), lambda: next(sizes), tmp_path) as losses:
        for count in (1, 4):
            parts = list(losses(np.random.default_rng(0)))
            assert len(parts) == count and sum(parts).item() == pytest.approx(0.5**2)


def test_its_rollouts_are_recorded(make_env, tmp_path):
    env = make_env(cameras=["wrist"], image_size=16, max_steps=4)
    record_demos(Linear(), lambda: env, tmp_path, episodes=1, rollouts=True)
    (episode,) = read_episodes(tmp_path)
    assert episode.length == 4 and 0.01 < episode.column("action").std() < 0.2  # greedy actions are all 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (None, r"Linear lacks `imitation_loss\(obs, actions\)`"),
        (torch.mean, r"Linear.imitation_loss returned shape \[\], not \[B, H, A\] = \[\d+, 2, 7\]"),
        (lambda loss: loss * np.nan, "Linear.imitation_loss returned NaN"),
        (lambda loss: loss.tolist(), "must return a torch tensor"),
        (torch.Tensor.detach, "no gradient"),
    ],
)
def test_a_faulty_loss_is_named(data, tmp_path, spoil, message):
    policy = Linear()
    policy.imitation_loss = spoil and (lambda obs, actions: spoil(Linear.imitation_loss(policy, obs, actions)))
    with pytest.raises(UserError, match=message):
        sft(data, tmp_path, policy=policy)
    assert not (tmp_path / "checkpoint").exists()
    with pytest.raises(UserError, match=message), demonstrations(data, policy, None, tmp_path):
        pass
