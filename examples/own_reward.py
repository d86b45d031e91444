"""Your own reward, from the poses of named objects.

    python examples/own_reward.py [OUT]

That trains a new policy for a moment. To train the quickstart's clone, in this folder:

    vla-rl train recipe=quickstart policy=runs/cloned reward._target_=own_reward.Delivery +reward.weight=2
"""

import sys
from functools import partial

import numpy as np

from vla_rl.algorithms import PPO
from vla_rl.policies import Mini
from vla_rl.sim.env import LiberoEnv
from vla_rl.train import train


class Delivery:
    """Pays 1 for success, and `weight` for each metre by which a decision brings the item nearer to its place."""

    def __init__(self, item="alphabet_soup_1", place="basket_1", weight=1.0):
        self.item = item
        self.place = place
        self.weight = weight

    def __call__(self, episodes):
        return [self.rewards(episode) for episode in episodes]

    def rewards(self, episode):
        # An episode of T decisions has T + 1 poses of each object: x, y, z in metres, then a quaternion.
        offset = episode.objects[self.item][:, :2] - episode.objects[self.place][:, :2]
        distance = np.linalg.norm(offset, axis=1)
        rewards = self.weight * (distance[:-1] - distance[1:])
        rewards[-1] += episode.success
        return rewards


if __name__ == "__main__":
    out = sys.argv[1] if len(sys.argv) > 1 else "runs/own-reward"
    make_env = partial(LiberoEnv, num_envs=2, tasks=["libero_object/0"], image_size=32, max_steps=16)
    policy = Mini(["pick up the alphabet soup and place it in the basket"], image_size=32)
    brief = {"iterations": 2, "episodes": 1, "validation_episodes": 1, "patience": None}
    train(policy, make_env, out, algorithm=PPO(episodes=4), reward=Delivery(), **brief)
