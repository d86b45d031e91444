"""A user's classes, for a world in which the task is to walk to the right."""

import gymnasium
import numpy as np
import torch

from vla_rl.algorithms import GRPO
from vla_rl.sim.gym import GymEnv
from vla_rl.types import LIBERO_ACTIONS, ActionSpec, Sample, Score

ACTIONS = ActionSpec("native", 1, 20.0, "native", 1.0, (1.0,))


class Walk(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    observation_space = gymnasium.spaces.Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = 0.0
        return np.float32([self.x]), {}

    def step(self, action):
        self.x += float(action[0])
        return np.float32([self.x]), 0.0, self.x > 1, False, {"success": self.x > 1}


def walk(rows=4, limit=3):
    def make(task, count):
        return gymnasium.vector.SyncVectorEnv([Walk] * count)

    return GymEnv(rows, "walk", simulator=make, max_steps=limit)


class Net(torch.nn.Module):
    action_spec = ACTIONS
    cameras = ()
    temperature = 1.0

    def __init__(self, width):
        super().__init__()
        self.mean = torch.nn.Sequential(torch.nn.Linear(1, width), torch.nn.Linear(width, 1))

    def _distribution(self, state):
        return torch.distributions.Normal(self.mean(torch.as_tensor(state))[:, None], self.temperature)

    @torch.no_grad()
    def sample(self, obs, greedy):
        distribution = self._distribution(obs.state)
        noise = np.float32([np.random.default_rng(key).normal(size=(1, 1)) for key in obs.keys])
        actions = distribution.mean if greedy else distribution.mean + self.temperature * torch.as_tensor(noise)
        trace = {"state": obs.state, "actions": actions.numpy()}
        return Sample(actions.numpy(), trace, distribution.log_prob(actions).numpy())

    def score(self, trace):
        distribution = self._distribution(trace["state"])
        return Score(distribution.log_prob(torch.as_tensor(trace["actions"])), distribution.entropy())

    def rl_parameters(self):
        return self.parameters()


class Pupil(torch.nn.Module):
    action_spec = LIBERO_ACTIONS
    cameras = ()

    def __init__(self, horizon):
        super().__init__()
        self.horizon = horizon
        self.chunk = torch.nn.Parameter(torch.zeros(horizon, 7))

    def sample(self, obs, greedy):
        return Sample(self.chunk.detach().expand(len(obs.state), -1, -1).numpy())

    def imitation_loss(self, obs, actions):
        return (self.chunk - torch.as_tensor(actions)) ** 2


class Steady:
    action_spec = ACTIONS
    cameras = ()

    def __init__(self, speed=0.0):
        self.speed = speed

    def sample(self, obs, greedy):
        return Sample(np.full((len(obs.state), 1, 1), self.speed))


class Distance:
    def __init__(self, gain=1.0):
        self.gain = gain

    def __call__(self, episodes):
        return [self.gain * np.diff(episode.state[:, 0]) for episode in episodes]


class Scaled:
    """Version 0.1.0 passed the default reward's `scale` to every class, so some require it."""

    def __init__(self, scale, penalty):
        pass


class Anything:
    def __init__(self, **arguments):
        pass


class Grouped(GRPO):
    pass


class Episodic:
    def __init__(self, episodes=8):
        pass
