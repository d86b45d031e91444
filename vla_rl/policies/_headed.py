"""A policy made of a backbone, which turns a scene into one vector, and any of the heads."""

import abc
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl.policies._base import BasePolicy, Draw, Inputs
from vla_rl.policies._heads import Head
from vla_rl.types import Score

_MIN_STATE_SPREAD, _MIN_ACTION_SPREAD = 0.01, 0.05  # a number that the data hold still must not be blown up


class Headed(BasePolicy):
    head: Head
    state_scaling: Tensor  # [2, S]: centre and spread
    action_scaling: Tensor  # [2, A]

    def rl_parameters(self) -> Iterator[nn.Parameter]:
        return self.head.rl_parameters() if self.head.freezes_backbone else super().rl_parameters()

    @abc.abstractmethod
    def _encode(self, inputs: Inputs) -> Tensor:
        """[B, F]."""

    def _add_scaling(self, state_size: int) -> None:
        for name, size in (("state_scaling", state_size), ("action_scaling", self.action_spec.size)):
            self.register_buffer(name, torch.stack([torch.zeros(size), torch.ones(size)]))

    def fit_scaling(self, states: np.ndarray, actions: np.ndarray) -> None:
        low, high = actions.min(0), actions.max(0)
        self.state_scaling[:] = self.on_device(np.stack([states.mean(0), states.std(0).clip(_MIN_STATE_SPREAD)]))
        self.action_scaling[:] = self.on_device(
            np.stack([(low + high) / 2, ((high - low) / 2).clip(_MIN_ACTION_SPREAD)])
        )

    def _state(self, inputs: Inputs) -> Tensor:
        return (self.on_device(inputs["state"]) - self.state_scaling[0]) / self.state_scaling[1]

    def features_of(self, inputs: Inputs) -> Tensor:
        return self.on_device(inputs["features"]) if "features" in inputs else self._encode(inputs).float()

    def _trace(self, inputs: Inputs) -> Inputs:
        return {"features": self.features_of(inputs).cpu().numpy()} if self.head.freezes_backbone else inputs

    def draw_chunks(self, inputs: Inputs, keys: np.ndarray, count: int, greedy: bool) -> Draw:
        features = self.features_of(inputs)
        with _full_precision(features):
            scaled, choice = self.head.draw(features, None if greedy else keys, self.temperature, count)
            single = count == 1 and not greedy
            log_prob = self.head.score(features, choice[:, 0], self.temperature).log_prob if single else None
        return Draw((self.action_scaling[0] + self.action_scaling[1] * scaled).cpu().numpy(), choice, log_prob)

    def _score(self, inputs: Inputs, choice: Tensor) -> Score:
        features = self.features_of(inputs)
        with _full_precision(features):
            return self.head.score(features, choice, self.temperature)

    def _imitation_loss(self, inputs: Inputs, actions: np.ndarray, during_rl: bool = False) -> Tensor:
        scaled = (self.on_device(actions) - self.action_scaling[0]) / self.action_scaling[1]
        with torch.set_grad_enabled(not (during_rl and self.head.freezes_backbone)):
            features = self.features_of(inputs)
        with _full_precision(features):
            return self.head.imitation_loss(features, scaled.clamp(-1, 1), during_rl)


def _full_precision(like: Tensor) -> torch.autocast:
    return torch.autocast(like.device.type, enabled=False)
