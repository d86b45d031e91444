"""Your own policy: a plain `torch.nn.Module` that is cloned, improved by RL, saved, loaded and scored.

    python examples/own_policy.py [OUT]

That runs each step briefly. From the command line, in this folder:

    vla-rl sft data=runs/demos policy._target_=own_policy.WristPolicy +policy.width=128 out=runs/own
    vla-rl train policy=runs/own policy._target_=own_policy.WristPolicy reward=stage out=runs/own-rl
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from vla_rl.algorithms import GRPO
from vla_rl.checkpoint import load_policy
from vla_rl.demos import record_demos
from vla_rl.evaluate import evaluate
from vla_rl.rewards import MilestoneReward
from vla_rl.sft import sft
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.train import train
from vla_rl.types import LIBERO_ACTIONS, Sample, Score


class WristPolicy(nn.Module):
    """A Gaussian over chunks of 8 actions, from the wrist camera and the arm's state."""

    action_spec = LIBERO_ACTIONS
    cameras = ("wrist",)
    image_size = 32
    horizon = 8
    temperature = 1.0

    def __init__(self, width=64):
        super().__init__()
        self.vision = nn.Sequential(nn.Conv2d(3, 16, 8, stride=8), nn.ReLU(), nn.Flatten())
        self.mean = nn.Sequential(nn.Linear(16 * 4 * 4 + 8, width), nn.ReLU(), nn.Linear(width, self.horizon * 7))
        self.log_deviation = nn.Parameter(torch.full((7,), -2.0))

    def distribution(self, frames, state):
        device = self.log_deviation.device
        pixels = torch.as_tensor(frames, device=device).permute(0, 3, 1, 2) / 255
        features = torch.cat([self.vision(pixels), torch.as_tensor(state, device=device)], 1)
        mean = self.mean(features).unflatten(1, (self.horizon, 7))
        return torch.distributions.Normal(mean, self.temperature * self.log_deviation.exp())

    @torch.no_grad()
    def sample(self, obs, greedy):
        distribution = self.distribution(obs.images["wrist"], obs.state)
        if greedy:
            return Sample(distribution.mean.cpu().numpy())
        # Noise from each row's key makes an episode the same whatever else is in the batch.
        noise = np.array([np.random.default_rng(key).standard_normal((self.horizon, 7)) for key in obs.keys])
        chunk = distribution.mean + distribution.stddev * torch.tensor(noise).to(distribution.mean)
        trace = {"wrist": obs.images["wrist"], "state": obs.state, "chunk": chunk.cpu().numpy()}
        return Sample(trace["chunk"], trace, distribution.log_prob(chunk).cpu().numpy())

    def score(self, trace):
        distribution = self.distribution(trace["wrist"], trace["state"])
        chunk = torch.tensor(trace["chunk"]).to(distribution.mean)
        return Score(distribution.log_prob(chunk), distribution.entropy())

    def rl_parameters(self):
        return self.parameters()

    def imitation_loss(self, obs, actions):  # only `sft` and `demos=` need this
        mean = self.distribution(obs.images["wrist"], obs.state).mean
        return (mean - torch.tensor(actions).to(mean)).abs()


if __name__ == "__main__":
    out = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/own-policy")
    make_env = partial(LiberoEnv, num_envs=2, tasks=["libero_object/0"], cameras=["wrist"], image_size=32)
    make_short_env = partial(make_env, max_steps=16)
    torch.manual_seed(0)
    policy = WristPolicy()

    record_demos(ScriptedExpert(), make_env, out / "demos", episodes=2)
    sft(out / "demos", out / "cloned", policy=policy, steps=100)
    brief = {"iterations": 2, "episodes": 1, "validation_episodes": 1}
    train(policy, make_short_env, out / "rl", algorithm=GRPO(groups=1, group_size=4), reward=MilestoneReward(), **brief)
    evaluate(load_policy(out / "rl", policy_class=WristPolicy), make_short_env, out / "scores", episodes=1)
