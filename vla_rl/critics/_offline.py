"""Three ways to learn Q from a fixed set of transitions."""

import abc
import copy
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vla_rl._nn.hl_gauss import histogram
from vla_rl._settings.critic import CriticSettings
from vla_rl._support.draws import Draws
from vla_rl._support.errors import UserError
from vla_rl.critics._critic import QCritic
from vla_rl.critics._networks import SUPPORT, mlp, to_values
from vla_rl.critics._transitions import Transitions
from vla_rl.types import on_host

_BATCH_SIZE = 256
_LEARNING_RATE = 1e-3
_TARGET_RATE = 0.02
_FEATURE_NOISE = 0.1
_CALQL_SAMPLES = 4  # chunks of each kind: uniform, the policy's in this state, and the policy's in the next


def expectile_weights(higher: Tensor, expectile: float) -> Tensor:
    """Return the weight of each error, by whether its target is `higher` than the estimate."""
    return torch.where(higher, expectile, 1 - expectile)


def conservative_gap(taken: Tensor, uniform: Tensor, sampled: Tensor, returns: Tensor) -> Tensor:
    """Return how far other chunks' values are above the data's, as in Cal-QL.

    The policy's own chunks, `sampled`, are not pushed below what the data earned.
    """
    calibrated = sampled.maximum(returns[:, None])
    return torch.cat([uniform, calibrated], -1).logsumexp(-1) - taken


class Learner(abc.ABC):
    """The training loop. A method supplies its loss."""

    bins: ClassVar[int] = 1
    """The outputs of each of the critic's networks."""

    def __init__(self, critic: QCritic, settings: CriticSettings, rng: np.random.Generator) -> None:
        self.critic = critic
        self.settings = settings
        self.rng = rng
        self.target = copy.deepcopy(critic.twins).requires_grad_(False)
        self.state_value = mlp(critic.policy.config["width"], self.bins).to(critic.policy.action_scaling.device)

    @abc.abstractmethod
    def loss(self, batch: Transitions, features: Tensor, outputs: Tensor) -> Tensor:
        """Return the loss. `features` are the batch's with noise, and `outputs` [2, B, bins] the twins' for them."""

    def train(self, data: Transitions) -> Iterator[dict[str, float]]:
        """Take the steps, and yield the metrics of each."""
        twins = self.critic.twins
        steps = self.settings.steps
        optimizer = torch.optim.AdamW([*twins.parameters(), *self.state_value.parameters()], _LEARNING_RATE, fused=True)
        # Constant for the first half, and then falling to zero.
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(2 * (1 - step / steps), 1))
        draws = Draws(on_host(data.weights))
        for _ in range(steps):
            batch = data[draws.rows(self.rng, _BATCH_SIZE)]
            # Without noise, the features of a frame would name its episode, and Q would have no need of the action.
            features = batch.features + _FEATURE_NOISE * torch.randn_like(batch.features)
            outputs = twins.of_taken(features, batch.chunks)
            loss = self.loss(batch, features, outputs)
            if not loss.isfinite():
                raise UserError("The critic's loss is not finite. Lower conservatism, or check the data's actions.")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            with torch.no_grad():
                torch._foreach_lerp_(list(self.target.parameters()), list(twins.parameters()), _TARGET_RATE)
            yield {"loss": loss.item(), "q": to_values(outputs).mean().item()}


class IQL(Learner):
    """A state's value V is an expectile of the Q of the data's chunks. No other action enters any target."""

    @torch.no_grad()
    def q_targets(self, batch: Transitions) -> Tensor:
        """Return r + discount * V(next state), [B]."""
        return batch.rewards + batch.discounts * to_values(self.state_value(batch.next_features))

    def loss(self, batch: Transitions, features: Tensor, outputs: Tensor) -> Tensor:
        """Return the sum of V's loss and Q's."""
        with torch.no_grad():
            both = self.target.of_taken(features, batch.chunks)
            lower_q = both[to_values(both).argmin(0), torch.arange(len(batch))]  # [B, bins]
        value = self.state_value(features)
        weights = expectile_weights(to_values(lower_q) >= to_values(value), self.settings.expectile)
        value_loss = (weights * self._value_errors(value, lower_q)).mean()
        return value_loss + self._q_errors(outputs, self.q_targets(batch)).mean()

    def _value_errors(self, value: Tensor, lower_q: Tensor) -> Tensor:
        return (lower_q - value)[:, 0].square()

    def _q_errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs[..., 0] - targets).square()


class DEAS(IQL):
    """IQL with histograms of returns, and cross-entropy in place of squared errors."""

    bins = 101

    def _value_errors(self, value: Tensor, lower_q: Tensor) -> Tensor:
        return F.cross_entropy(value, lower_q.softmax(-1), reduction="none")

    def _q_errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -(histogram(targets, *SUPPORT, self.bins) * outputs.log_softmax(-1)).sum(-1)


class CalQL(Learner):
    """Q-learning with a penalty on chunks that the data do not hold. The actor is the policy that will be steered."""

    def loss(self, batch: Transitions, features: Tensor, outputs: Tensor) -> Tensor:
        """Return the squared Bellman error plus the penalty."""
        with torch.no_grad():
            chunks = self._policy_chunks(batch.features)
            next_chunks = self._policy_chunks(batch.next_features)
            best_next = self.target.lower(batch.next_features, next_chunks).amax(1)
            targets = batch.rewards + batch.discounts * best_next.clamp(-1, 0)
        uniform_chunks = 2 * torch.rand_like(chunks) - 1

        # The paper's weight of the penalty is for a reward of -1 a decision, so our scaling of returns is undone.
        unit = 1 / (1 - self.settings.discount)
        others = unit * to_values(self.critic.twins(features, torch.cat([uniform_chunks, chunks, next_chunks], 1)))
        taken = unit * outputs[..., 0]
        gap = conservative_gap(taken, others[..., :_CALQL_SAMPLES], others[..., _CALQL_SAMPLES:], unit * batch.returns)
        bellman_error = (taken - unit * targets).square()
        return (bellman_error + self.settings.conservatism * gap).mean() / unit**2

    def _policy_chunks(self, features: Tensor) -> Tensor:
        """Return scaled chunks [B, N, H, A] that the policy draws."""
        policy = self.critic.policy
        centre, spread = policy.action_scaling
        drawn = policy.head.draw(features, self.rng, policy.temperature, _CALQL_SAMPLES)[0]
        return self.critic.scale(centre + spread * drawn)


LEARNERS: dict[str, type[Learner]] = {"calql": CalQL, "iql": IQL, "deas": DEAS}
