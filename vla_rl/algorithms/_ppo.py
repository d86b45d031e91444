"""PPO, with one value, reward and discount for each chunk."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vla_rl._support.errors import UserError, check_count, check_flag, check_number
from vla_rl.algorithms._critic import ValueNetwork, critic_inputs
from vla_rl.algorithms._maths import adaptive_lambda, gae
from vla_rl.algorithms._update import OnPolicy, Run
from vla_rl.protocols import Policy
from vla_rl.types import Episode

_CRITIC_EPOCHS, _CRITIC_BATCH = 10, 128  # the critic is tiny, so it can afford a closer fit than the policy


@dataclass(kw_only=True)
class PPO(OnPolicy):
    episodes: int = 64
    gamma: float = 0.99
    gae_lambda: float = 0.95
    gae_alpha: float | None = None
    normalise_advantages: bool = True
    critic_learning_rate: float = 1e-3
    critic_warmup: int = 2
    value_clip: float | None = None
    value_bins: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(check_count, 1, "episodes")
        self._check(check_count, 0, "critic_warmup")
        self._check(check_number, 0, "critic_learning_rate")
        self._check_if_set(check_number, 1e-6, "gae_alpha", "value_clip")
        self._check_if_set(check_count, 2, "value_bins")
        check_flag("algorithm.normalise_advantages", self.normalise_advantages)
        for name in ("gamma", "gae_lambda"):
            check_number(f"algorithm.{name}", getattr(self, name), 0, 1)
        if self.value_clip and self.value_bins:
            raise UserError("A histogram of values cannot be clipped. Set algorithm.value_clip or value_bins to null.")

    def _bind(self, policy: Policy, truth_size: int) -> None:
        super()._bind(policy, truth_size)
        for name in ("critic", *["cost_critic"] * (self.cost_limit is not None)):
            critic = self._modules[name] = ValueNetwork(truth_size + 1, self.value_bins, self.value_clip)
            self._optimizers[name] = torch.optim.Adam(critic.parameters(), self.critic_learning_rate)

    def _iterate(self, run: Run, iteration: int, rng: np.random.Generator) -> dict[str, float]:
        scored = [entry for entry in run(self.episodes, 1) if entry]
        if not scored:
            return {"signal": 0.0}
        episodes, rewards = zip(*scored, strict=True)
        advantages, metrics = self._advantages("critic", episodes, rewards, rng)
        metrics["signal"] = float(np.mean([earned.any() for earned in rewards]))
        if self.cost_limit is not None:
            costs = self._advantages("cost_critic", episodes, [episode.costs for episode in episodes], rng)[0]
            metrics |= self._adjust_multiplier(episodes)
            advantages = self._constrained(advantages, costs)
        # An unfitted critic's advantages would only damage the policy, and so would those of a batch with no reward.
        if iteration <= self.critic_warmup or not (metrics["signal"] or self.cost_limit is not None):
            return metrics
        return metrics | self._update(episodes, advantages, rng)

    def _advantages(
        self, name: str, episodes: Sequence[Episode], rewards: Sequence[np.ndarray], rng: np.random.Generator
    ) -> tuple[list[np.ndarray], dict[str, float]]:
        """By the critic as it stands, which is then fitted to these episodes."""
        critic, inputs = self._modules[name], [critic_inputs(episode) for episode in episodes]
        assert isinstance(critic, ValueNetwork)
        if not self._optimizers[name].state:
            critic.fit_scaling(torch.cat(inputs), max(float(np.abs(earned.cumsum()).max()) for earned in rewards))
        advantages, gains, old = [], [], []
        for episode, earned, moments in zip(episodes, rewards, inputs, strict=True):
            with torch.no_grad():
                values = critic(moments).numpy()
            lam = adaptive_lambda(len(earned), self.gae_alpha, self.gae_lambda)
            advantages.append(gae(earned, values, episode.terminal, self.gamma, lam))
            # With length-adaptive GAE, the critic's targets are whole returns, as in VAPO.
            gains.append(gae(earned, values, episode.terminal, self.gamma, 1.0) if self.gae_alpha else advantages[-1])
            old.append(values[:-1])
        flat, gain, value = map(np.concatenate, (advantages, gains, old))
        metrics = {"explained_variance": float(1 - gain.var() / ((gain + value).var() + 1e-8))}
        data = (
            torch.cat([moments[:-1] for moments in inputs]),
            torch.tensor(gain + value).float(),
            torch.tensor(value),
        )
        metrics["value_loss"] = self._fit_critic(name, critic, data, rng)
        if self.normalise_advantages:
            advantages = [(part - flat.mean()) / (flat.std() + 1e-8) for part in advantages]
        return advantages, metrics

    def _fit_critic(self, name: str, critic: ValueNetwork, data: tuple[Tensor, ...], rng: np.random.Generator) -> float:
        for _ in range(_CRITIC_EPOCHS):
            for rows in torch.from_numpy(rng.permutation(len(data[0]))).split(_CRITIC_BATCH):
                critic.loss(*(column[rows] for column in data)).backward()
                self._step(name)
        with torch.no_grad():
            return float((critic(data[0]) - data[1]).square().mean())
