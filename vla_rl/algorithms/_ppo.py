"""PPO, with one value, reward and discount for each chunk."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._errors import check_count, check_number
from vla_rl.algorithms._maths import gae
from vla_rl.algorithms._update import OnPolicy, Run
from vla_rl.protocols import Policy, Reward
from vla_rl.types import Episode

_CRITIC_EPOCHS, _CRITIC_BATCH = 10, 128  # the critic is tiny, so it can afford a closer fit than the policy


@dataclass(kw_only=True)
class PPO(OnPolicy):
    episodes: int = 64
    gamma: float = 0.99
    gae_lambda: float = 0.95
    critic_learning_rate: float = 1e-3
    critic_warmup: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(check_count, 1, "episodes")
        self._check(check_count, 0, "critic_warmup")
        self._check(check_number, 0, "critic_learning_rate")
        for name in ("gamma", "gae_lambda"):
            check_number(f"algorithm.{name}", getattr(self, name), 0, 1)

    def _bind(self, policy: Policy, truth_size: int) -> None:
        super()._bind(policy, truth_size)
        self._critic = self._modules["critic"] = _Critic(truth_size + 1)
        self._optimizers["critic"] = torch.optim.Adam(self._critic.parameters(), self.critic_learning_rate)

    def _iterate(self, run: Run, reward: Reward, iteration: int, rng: np.random.Generator) -> dict[str, float]:
        episodes = [episode for episode in run(self.episodes, 1) if len(episode.steps)]
        if not episodes:
            return {"signal": 0.0}
        inputs, rewards = [_critic_inputs(episode) for episode in episodes], [reward(episode) for episode in episodes]
        if iteration == 1:
            self._critic.fit_scaling(torch.cat(inputs))
        with torch.no_grad():
            values = [self._critic(moments).numpy() for moments in inputs]
        advantages = [
            gae(earned, value, episode.success or episode.diverged, self.gamma, self.gae_lambda)
            for episode, earned, value in zip(episodes, rewards, values, strict=True)
        ]
        flat = np.concatenate(advantages)
        targets = flat + np.concatenate([value[:-1] for value in values])
        metrics = {
            "signal": float(np.mean([earned.any() for earned in rewards])),
            "explained_variance": float(1 - flat.var() / (targets.var() + 1e-8)),
            "value_loss": self._fit_critic(
                torch.cat([moments[:-1] for moments in inputs]), torch.tensor(targets).float(), rng
            ),
        }
        if iteration <= self.critic_warmup:  # an unfitted critic's advantages would only damage the policy
            return metrics
        return metrics | self._update(
            episodes, [(part - flat.mean()) / (flat.std() + 1e-8) for part in advantages], rng
        )

    def _fit_critic(self, inputs: Tensor, targets: Tensor, rng: np.random.Generator) -> float:
        for _ in range(_CRITIC_EPOCHS):
            for rows in torch.from_numpy(rng.permutation(len(inputs))).split(_CRITIC_BATCH):
                self._step("critic", nn.functional.mse_loss(self._critic(inputs[rows]), targets[rows]))
        with torch.no_grad():
            return float(nn.functional.mse_loss(self._critic(inputs), targets))


def _critic_inputs(episode: Episode) -> Tensor:
    """[T + 1, S]. The critic is never deployed, so it reads the simulator's truth in place of pixels."""
    return torch.from_numpy(np.c_[episode.state, episode.privileged, np.maximum.accumulate(episode.progress)]).float()


class _Critic(nn.Module):
    scaling: Tensor

    def __init__(self, size: int, width: int = 128) -> None:
        super().__init__()
        self.register_buffer("scaling", torch.stack([torch.zeros(size), torch.ones(size)]))
        self.layers = nn.Sequential(
            nn.Linear(size, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
        )

    def fit_scaling(self, inputs: Tensor) -> None:
        self.scaling[:] = torch.stack([inputs.mean(0), inputs.std(0).clamp(min=0.02)])

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers((inputs - self.scaling[0]) / self.scaling[1])[:, 0]
