"""PPO, with one value, reward and discount for each chunk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vla_rl._settings.algorithms import PPOSettings
from vla_rl.algorithms._maths import adaptive_lambda, gae
from vla_rl.algorithms._on_policy import OnPolicy
from vla_rl.algorithms._optimizers import clipped_step
from vla_rl.algorithms._value import ValueNetwork
from vla_rl.protocols import EpisodeSource, Policy
from vla_rl.types import Episode, Needs, RunInfo, ScoredEpisode

# The value network is tiny, so it can afford a closer fit than the policy.
_VALUE_EPOCHS = 10
_VALUE_BATCH = 128
# The names under which runs store the value networks of reward and of cost.
_REWARD = "critic"
_COST = "cost_critic"


class _Estimate(NamedTuple):
    advantages: list[np.ndarray]  # [T] for each episode
    metrics: dict[str, float]


@dataclass(kw_only=True)
class PPO(PPOSettings, OnPolicy):
    """Proximal policy optimisation, with GAE over chunks.

    An iteration calls `value_inputs` and `advantages` for each episode, and then `update`. Each may be overridden.
    """

    @property
    def needs(self) -> Needs:
        """The policy's features, if the value network reads them."""
        return Needs(features=self.value_features)

    @property
    def episodes_per_draw(self) -> int:
        """The most episodes that it asks for at once."""
        return self.episodes

    def setup(self, policy: Policy, run: RunInfo) -> None:
        """Begin training `policy`, with a new value network."""
        super().setup(policy, run)
        self._value_networks: dict[str, ValueNetwork] = {}
        self._add_value_networks(self.value_size(run))

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Go on from what `state_dict` returned. A run whose value network never read features goes on without."""
        stored_size = state[f"{_REWARD}.scaling"].shape[1]
        if self.value_features and stored_size == self.value_size(self._run) - self._run.feature_size:
            self.value_features = False
            self._add_value_networks(stored_size)
        super().load_state_dict(state)

    def iterate(self, source: EpisodeSource) -> dict[str, float]:
        """Draw `episodes` episodes, fit the value network, update the policy, and return metrics."""
        groups = source.draw(self.episodes)
        scored = [entry for group in groups for entry in group]
        if not scored:
            if groups:
                self._without_update(source.rng)
            return {"signal": 0.0}

        episodes = [episode for episode, _ in scored]
        inputs = [torch.from_numpy(self.value_inputs(entry)).float() for entry in scored]
        advantages, metrics = self._estimate(_REWARD, scored, inputs, source.rng)
        informative = [rewards.any() for _, rewards in scored]
        if self.cost_limit is not None:
            informative = [rewards.any() or episode.costs.any() for episode, rewards in scored]
            costed = [ScoredEpisode(episode, episode.costs) for episode in episodes]
            cost_advantages = self._estimate(_COST, costed, inputs, source.rng).advantages
            metrics["multiplier"] = self._constraint.adjust([episode.costs.sum() for episode in episodes])
            advantages = self._constraint.combine(advantages, cost_advantages)
        metrics["signal"] = float(np.mean(informative))

        # The advantages of an unfitted value network would only damage the policy, as would those of no reward.
        if source.iteration <= self.critic_warmup or not metrics["signal"]:
            self._without_update(source.rng)
            return metrics
        return metrics | self.update(episodes, advantages, source.rng)

    def value_size(self, run: RunInfo) -> int:
        """Return S, the number of columns in `value_inputs`."""
        privileged_size = run.privileged_size if self.value_privileged else 0
        return run.state_size + privileged_size + 1 + (run.feature_size if self.value_features else 0)

    def value_inputs(self, scored: ScoredEpisode) -> np.ndarray:
        """Return what the value network reads at each moment, [T + 1, S]."""
        episode = scored.episode
        # The best progress so far says which milestones are paid already. So does the reward earned so far.
        if self.value_privileged:
            columns = [episode.state, episode.privileged, np.maximum.accumulate(episode.progress)]
        else:
            columns = [episode.state, np.append(0, scored.rewards.cumsum())]
        if self.value_features and episode.features is not None:
            columns.append(episode.features)
        return np.column_stack(columns)

    def advantages(self, episode: Episode, rewards: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return one episode's advantages [T], from its rewards [T] and values [T + 1]."""
        gae_lambda = adaptive_lambda(len(rewards), self.gae_alpha, self.gae_lambda)
        return gae(rewards, values, episode.terminal, self.gamma, gae_lambda)

    def _add_value_networks(self, size: int) -> None:
        for name in [_REWARD] if self.cost_limit is None else [_REWARD, _COST]:
            network = ValueNetwork(size, self.value_bins, self.value_clip)
            self._value_networks[name] = network
            self._modules[name] = network
            self._optimizers[name] = torch.optim.Adam(network.parameters(), self.critic_learning_rate)

    def _estimate(
        self, name: str, scored: Sequence[ScoredEpisode], inputs: list[Tensor], rng: np.random.Generator
    ) -> _Estimate:
        """Find advantages by a value network as it stands, and then fit it to these episodes."""
        network = self._value_networks[name]
        if not self._optimizers[name].state:
            largest_return = max(float(np.abs(rewards.cumsum()).max()) for _, rewards in scored)
            network.fit_scaling(torch.cat(inputs), largest_return)

        advantages = []
        corrections = []  # from each value to its target
        old_values = []
        for (episode, rewards), moments in zip(scored, inputs, strict=True):
            with torch.no_grad():
                values = network(moments).numpy()
            advantages.append(self.advantages(episode, rewards, values))
            if self.gae_alpha:  # VAPO's value network fits whole returns
                corrections.append(gae(rewards, values, episode.terminal, self.gamma, 1.0))
            else:
                corrections.append(advantages[-1])
            old_values.append(values[:-1])

        correction = np.concatenate(corrections)
        old_value = np.concatenate(old_values)
        targets = correction + old_value
        at_decisions = torch.cat([moments[:-1] for moments in inputs])
        metrics = {
            "explained_variance": float(1 - correction.var() / (targets.var() + 1e-8)),
            "value_loss": self._fit(name, at_decisions, torch.tensor(targets).float(), torch.tensor(old_value), rng),
        }
        if not any(rewards.any() for _, rewards in scored):  # all that is left is the network's own error
            advantages = [np.zeros_like(each) for each in advantages]
        elif self.normalise_advantages:
            joined = np.concatenate(advantages)
            advantages = [(each - joined.mean()) / (joined.std() + 1e-8) for each in advantages]
        return _Estimate(advantages, metrics)

    def _fit(self, name: str, inputs: Tensor, targets: Tensor, old_values: Tensor, rng: np.random.Generator) -> float:
        """Fit a value network, and return its mean squared error afterwards."""
        network = self._value_networks[name]
        for _ in range(_VALUE_EPOCHS):
            for rows in torch.from_numpy(rng.permutation(len(inputs))).split(_VALUE_BATCH):
                network.loss(inputs[rows], targets[rows], old_values[rows]).backward()
                clipped_step(self._optimizers[name], self.max_grad_norm, "value network")
        with torch.no_grad():
            return float((network(inputs) - targets).square().mean())
