"""A policy made of a backbone, which turns a scene into one vector, and any of the heads."""

import abc
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._support.precision import full_precision
from vla_rl.policies._base import BasePolicy, Draw, Inputs
from vla_rl.policies._embodiment import least_state_spread
from vla_rl.policies._heads import Head
from vla_rl.types import Observation, Score, on_host

_MIN_ACTION_SPREAD = 0.05  # a number that the data hold still must not be blown up


class Headed(BasePolicy):
    """A subclass supplies `prepare_inputs` and `_encode`. The head works on actions scaled to -1..1."""

    head: Head
    state_scaling: Tensor  # [2, S]: centre and spread
    action_scaling: Tensor  # [2, A]

    @abc.abstractmethod
    def _encode(self, inputs: Inputs) -> Tensor:
        """Return features [B, F]."""

    def rl_parameters(self) -> Iterator[nn.Parameter]:
        """Yield the weights that RL may change. Some heads leave the backbone as it was cloned."""
        return self.head.rl_parameters() if self.head.freezes_backbone else super().rl_parameters()

    def fit_scaling(self, states: np.ndarray, actions: np.ndarray) -> None:
        """Scale states [N, S] to unit variance, and the range of actions [N, A] to -1..1."""
        state_spread = states.std(0).clip(least_state_spread(states, self.action_spec))
        self.state_scaling[:] = self.on_device(np.stack([states.mean(0), state_spread]))
        low = actions.min(0)
        high = actions.max(0)
        action_spread = ((high - low) / 2).clip(_MIN_ACTION_SPREAD)
        self.action_scaling[:] = self.on_device(np.stack([(low + high) / 2, action_spread]))

    @torch.no_grad()
    def features(self, obs: Observation) -> np.ndarray:
        """Return the vector [B, F] that the head reads."""
        with self._acting():
            return on_host(self.features_of(self.prepare_inputs(obs)))

    @torch.no_grad()
    def greedy_with_features(self, obs: Observation) -> tuple[np.ndarray, np.ndarray]:
        """Return the greedy chunks [B, H, A] and `features`, from one pass of the backbone."""
        with self._acting():
            features = self.features_of(self.prepare_inputs(obs))
            return self.draw_chunks({"features": features}, obs.keys, 1, True).actions[:, 0], on_host(features)

    def features_of(self, inputs: Inputs) -> Tensor:
        """Return features [B, F] from prepared inputs, or from a trace that holds them already."""
        if "features" in inputs:
            return self.on_device(inputs["features"])
        return self._encode(inputs).float()

    def draw_chunks(self, inputs: Inputs, keys: np.ndarray, count: int, greedy: bool) -> Draw:
        """Draw `count` chunks for each row, with noise from that row's key."""
        features = self.features_of(inputs)
        log_prob = None
        with full_precision(features):
            scaled, choice = self.head.draw(features, None if greedy else keys, self.temperature, count)
            if count == 1 and not greedy:
                log_prob = self.head.score(features, choice[:, 0], self.temperature).log_prob
        centre, spread = self.action_scaling
        return Draw(on_host(centre + spread * scaled), choice, log_prob)

    def _trace(self, inputs: Inputs) -> Inputs:
        if self.head.freezes_backbone:
            return {"features": on_host(self.features_of(inputs))}
        return inputs

    def _score(self, inputs: Inputs, choice: Tensor) -> Score:
        features = self.features_of(inputs)
        with full_precision(features):
            return self.head.score(features, choice, self.temperature)

    def _imitation_loss(self, inputs: Inputs, actions: np.ndarray, during_rl: bool = False) -> Tensor:
        centre, spread = self.action_scaling
        scaled = (self.on_device(actions) - centre) / spread
        backbone_is_frozen = during_rl and self.head.freezes_backbone
        with torch.set_grad_enabled(not backbone_is_frozen):
            features = self.features_of(inputs)
        with full_precision(features):
            return self.head.imitation_loss(features, scaled.clamp(-1, 1), during_rl)

    def _add_scaling(self, state_size: int) -> None:
        for name, size in (("state_scaling", state_size), ("action_scaling", self.action_spec.size)):
            self.register_buffer(name, torch.stack([torch.zeros(size), torch.ones(size)]))

    def _scaled_state(self, inputs: Inputs) -> Tensor:
        centre, spread = self.state_scaling
        return (self.on_device(inputs["state"]) - centre) / spread
