"""Your own algorithm: REINFORCE, with the other episodes from the same start as each one's baseline (RLOO).

    python examples/own_algorithm.py [OUT]

That trains a new policy for a moment. To improve the quickstart's clone, in this folder:

    vla-rl train recipe=quickstart policy=runs/cloned algorithm._target_=own_algorithm.LeaveOneOut

To change only a step of GRPO or PPO, derive from them instead: docs/extending.md shows how.
"""

import sys
from functools import partial

import numpy as np
import torch

from vla_rl.policies import Mini
from vla_rl.rewards import MilestoneReward
from vla_rl.sim.env import LiberoEnv
from vla_rl.train import train
from vla_rl.types import Needs


class LeaveOneOut:
    """One pass over each iteration's decisions, in small steps."""

    needs = Needs(repeated_starts=True)

    def __init__(self, starts=4, repeats=8, minibatch_size=64, learning_rate=3e-4, temperature=0.7):
        self.starts = starts
        self.repeats = repeats
        self.minibatch_size = minibatch_size
        self.learning_rate = learning_rate
        self.temperature = temperature

    def setup(self, policy, run):
        policy.temperature = self.temperature
        self.policy = policy
        self.optimizer = torch.optim.Adam(policy.rl_parameters(), self.learning_rate)

    def iterate(self, source):
        episodes = []
        advantages = []  # one for each decision
        for group in source.draw(self.starts, self.repeats):
            returns = np.array([rewards.sum() for _, rewards in group])
            if len(group) < 2 or np.ptp(returns) < 1e-4:
                continue
            baselines = (returns.sum() - returns) / (len(group) - 1)
            for (episode, rewards), advantage in zip(group, returns - baselines, strict=True):
                episodes.append(episode)
                advantages += [advantage] * len(rewards)
        if episodes:
            self.update(episodes, torch.tensor(advantages) / np.std(advantages), source.rng)
        return {"signal": len(episodes) / (self.starts * self.repeats)}

    def update(self, episodes, advantages, rng):
        traces = {name: np.concatenate([episode.trace[name] for episode in episodes]) for name in episodes[0].trace}
        for rows in torch.tensor(rng.permutation(len(advantages))).split(self.minibatch_size):
            score = self.policy.score({name: values[rows.numpy()] for name, values in traces.items()})
            log_prob = score.log_prob.sum((1, 2)).cpu()  # of whole chunks
            self.optimizer.zero_grad()
            (-advantages[rows] * log_prob).mean().backward()
            self.optimizer.step()

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


if __name__ == "__main__":
    out = sys.argv[1] if len(sys.argv) > 1 else "runs/own-algorithm"
    make_env = partial(LiberoEnv, num_envs=4, tasks=["libero_object/0"], image_size=32, max_steps=16)
    torch.manual_seed(0)
    policy = Mini(["pick up the alphabet soup and place it in the basket"], image_size=32)
    brief = {"iterations": 2, "episodes": 1, "validation_episodes": 1, "patience": None}
    train(policy, make_env, out, algorithm=LeaveOneOut(starts=1, repeats=4), reward=MilestoneReward(), **brief)
