"""Your own algorithm: rejection fine-tuning, which clones the policy's own successes.

    python examples/own_algorithm.py [OUT]

That trains a new policy for a moment. To improve the quickstart's clone, in this folder:

    vla-rl train recipe=quickstart policy=runs/cloned algorithm._target_=own_algorithm.CloneSuccesses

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


class CloneSuccesses:
    """Keeps the latest episodes with a high return, and makes their decisions likelier."""

    def __init__(self, episodes=32, keep=24, min_return=1.0, steps=20, learning_rate=3e-4, temperature=0.7):
        self.episodes = episodes
        self.keep = keep
        self.min_return = min_return  # success alone earns 1
        self.steps = steps
        self.learning_rate = learning_rate
        self.temperature = temperature

    def setup(self, policy, run):
        policy.temperature = self.temperature
        self.policy = policy
        self.optimizer = torch.optim.Adam(policy.rl_parameters(), self.learning_rate)
        self.traces = []  # of the kept episodes, oldest first

    def iterate(self, source):
        scored = [entry for group in source.draw(self.episodes) for entry in group]
        good = [episode.trace for episode, rewards in scored if rewards.sum() >= self.min_return]
        self.traces = (self.traces + good)[-self.keep :]
        metrics = {"signal": len(good) / self.episodes}
        if good:
            metrics["loss"] = self.update()
        return metrics

    def update(self):
        decisions = {name: np.concatenate([trace[name] for trace in self.traces]) for name in self.traces[0]}
        for _ in range(self.steps):
            loss = -self.policy.score(decisions).log_prob.mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        return loss.item()

    def state_dict(self):
        return {"optimizer": self.optimizer.state_dict(), "traces": self.traces}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state["optimizer"])
        self.traces = state["traces"]


if __name__ == "__main__":
    out = sys.argv[1] if len(sys.argv) > 1 else "runs/own-algorithm"
    make_env = partial(LiberoEnv, num_envs=4, tasks=["libero_object/0"], image_size=32, max_steps=16)
    policy = Mini(["pick up the alphabet soup and place it in the basket"], image_size=32)
    brief = {"iterations": 2, "episodes": 1, "validation_episodes": 1}
    train(policy, make_env, out, algorithm=CloneSuccesses(episodes=4, min_return=0), reward=MilestoneReward(), **brief)
