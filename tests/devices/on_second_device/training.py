"""Every head, family and algorithm trains on the second device. The large families do so in bfloat16."""

import numpy as np
import pytest
import torch

from vla_rl._gpu_check.models import draw_episodes, observe
from vla_rl.algorithms import GRPO, PPO, OffPolicy
from vla_rl.checkpoint import load_policy, save_policy
from vla_rl.sft import sft
from vla_rl.types import RunInfo, ScoredEpisode

HEADS = ("token", "gaussian", "residual", "flow_sde", "flow_noise")
ALGORITHMS = {
    "grpo": lambda **settings: GRPO(groups=1, group_size=2, **settings),
    "ppo": lambda **settings: PPO(episodes=2, critic_warmup=0, **settings),
}
FAMILIES = [
    *(("mini", {"head": head}, algorithm) for head in HEADS for algorithm in ALGORITHMS),
    ("oft", {}, "ppo"),
    ("oft", {"freeze_backbone": True}, "grpo"),
    ("openvla", {"lora": 2}, "grpo"),
    ("openvla_chunk", {"checkpointing": True}, "ppo"),
    ("vlm", {"head": "token", "lora": 2}, "ppo"),
    ("vlm", {"head": "flow_noise", "freeze_backbone": True}, "grpo"),
]


class Source:
    """Episodes of one decision. Every other one earns a reward."""

    iteration = 1

    def __init__(self, policy):
        self.policy = policy
        self.rng = np.random.default_rng(0)

    def draw(self, starts, repeats=1):
        episodes = draw_episodes(self.policy, starts * repeats)
        scored = [ScoredEpisode(episode, np.array([float(episode.success)])) for episode in episodes]
        return [scored[first : first + repeats] for first in range(0, len(scored), repeats)]


def assert_trains(policy, algorithm, device):
    """One iteration with every extra loss changes the weights, and so does one more after resuming."""
    obs = observe(policy, [0, 1])
    demonstrated = np.full((2, policy.horizon, policy.action_spec.size), 0.1, np.float32)
    run = RunInfo(imitation_losses=lambda rng: iter([policy.imitation_loss(obs, demonstrated).mean()]))
    policy.prepare_training()
    state = None
    for _ in range(2):
        learner = ALGORITHMS[algorithm](epochs=1, imitation=0.1, self_imitation=0.1, entropy_bonus=0.01, cost_limit=1)
        learner.setup(policy, run)
        if state is not None:
            learner.load_state_dict(state)
        before = [parameter.detach().cpu().clone() for parameter in policy.rl_parameters()]
        metrics = learner.iterate(Source(policy))
        assert metrics["updates"] == 1
        assert np.isfinite(list(metrics.values())).all()
        assert not all(old.equal(new.cpu()) for old, new in zip(before, policy.rl_parameters(), strict=True))
        state = on_host(learner.state_dict())
    assert {parameter.device for parameter in policy.parameters()} == {device}
    assert policy.candidates(obs, 2).shape == (2, 2, *demonstrated.shape[1:])


def on_host(state):
    """As a checkpoint gives it back."""
    if isinstance(state, dict):
        return {key: on_host(value) for key, value in state.items()}
    if isinstance(state, list):
        return [on_host(value) for value in state]
    return state.cpu() if torch.is_tensor(state) else state


@pytest.mark.parametrize(("name", "settings", "algorithm"), FAMILIES, ids=str)
def test_it_trains_and_resumes(small, device, name, settings, algorithm):
    assert_trains(small(name).open(device, **settings), algorithm, device)


def test_an_editor_learns_beside_a_policy_on_the_device(small, device, tmp_path):
    policy = small("mini").open(device)
    obs = observe(policy, [0, 1])
    algorithm = OffPolicy(episodes=2, warmup=2)
    algorithm.setup(policy, RunInfo(observation=obs))
    assert algorithm.iterate(Source(algorithm.actor))["edit_size"] > 0
    save_policy(algorithm.actor, tmp_path)
    found, expected = (load_policy(tmp_path, place).sample(obs, True).actions for place in (str(device), "cpu"))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_clone_acts_on_the_device_as_on_the_cpu(recorded, device, tmp_path):
    sft(recorded, tmp_path, policy_settings={"width": 16}, steps=2, batch_size=4, device=str(device))
    on_device, on_cpu = (load_policy(tmp_path, place) for place in (str(device), "cpu"))
    obs = observe(on_cpu, [0, 1])
    np.testing.assert_allclose(on_device.sample(obs, False).actions, on_cpu.sample(obs, False).actions, atol=1e-5)
