"""Your own gymnasium environment: a point learns to reach a goal, from nothing, in seconds.

    python examples/own_environment.py [OUT]

From the command line, in this folder:

    vla-rl train env=gymnasium env.tasks=own_environment:Reach-v0 policy=mini reward=env
"""

import sys
from functools import partial

import gymnasium
import numpy as np
import torch

from vla_rl.algorithms import PPO
from vla_rl.policies import Mini
from vla_rl.rewards import EnvReward
from vla_rl.sim.gym import GymEnv
from vla_rl.train import train


class Reach(gymnasium.Env):
    """The observation is the way to the goal. The reward is the distance gained."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # so that one seed gives one start
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.way = np.array([np.cos(angle), np.sin(angle)], np.float32)
        return self.way.copy(), {}

    def step(self, action):
        before = np.linalg.norm(self.way)
        self.way -= 0.2 * action
        after = np.linalg.norm(self.way)
        success = bool(after < 0.2)
        return self.way.copy(), float(before - after), success, False, {"success": success}


gymnasium.register("Reach-v0", Reach, max_episode_steps=15)

if __name__ == "__main__":
    out = sys.argv[1] if len(sys.argv) > 1 else "runs/own-environment"
    make_env = partial(GymEnv, num_envs=32, tasks="Reach-v0", instruction="reach the goal")
    env = make_env()
    action_spec = env.action_spec
    env.close()

    torch.manual_seed(0)
    policy = Mini(
        ["reach the goal"], cameras=[], state_size=2, action_spec=action_spec, head="gaussian", horizon=1, width=32
    )
    algorithm = PPO(episodes=32, gamma=0.5, critic_warmup=0, minibatch_size=64, learning_rate=1e-3)
    train(policy, make_env, out, algorithm=algorithm, reward=EnvReward(), iterations=15)
