"""Three ways to learn Q from a fixed set of transitions.

Each member of the ensemble has targets of its own, and its own random weight on each episode. So the members differ
about as much as critics from new data would.

Shapes: E members, B rows, N edits of each, D numbers in an edit.
"""

import abc
import copy
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._edit_space import EditSpace
from vla_rl._edits import Ensemble
from vla_rl._nn.hl_gauss import histogram
from vla_rl._nn.snapshots import TrainingState
from vla_rl._settings.critic import CriticSettings
from vla_rl._support.errors import UserError
from vla_rl.critics._edit_critic import MEMBERS, SUPPORT, Networks, to_values
from vla_rl.critics._transitions import Transitions

BATCH_SIZE = 64
_LEARNING_RATE = 1e-3
_TARGET_RATE = 0.02
_TARGET_SAMPLES = 6  # the edits among which Cal-QL's target takes the best
_PENALTY_SAMPLES = 2  # of each kind: uniform, and as the policy explores
_PENALTY_SCALE = 0.005  # of the paper's weight, at which a policy that seldom succeeds is never left


def expectile_weights(higher: Tensor, expectile: float) -> Tensor:
    """Return the weight of each error, by whether its target is `higher` than the estimate."""
    return torch.where(higher, expectile, 1 - expectile)


def conservative_gap(taken: Tensor, uniform: Tensor, sampled: Tensor, returns: Tensor) -> Tensor:
    """Return how far other chunks' values are above the data's, as in Cal-QL.

    The policy's own chunks, `sampled`, are not pushed below what the data earned.
    """
    calibrated = sampled.maximum(returns[:, None])
    return torch.cat([uniform, calibrated], -1).logsumexp(-1) - taken


class Learner(nn.Module, abc.ABC):
    """The optimiser's steps. A method supplies its losses. `temperature` is that of the policy's exploration."""

    bins: ClassVar[int] = 1
    """The outputs of each of the critic's networks."""

    def __init__(
        self,
        networks: Networks,
        space: EditSpace,
        settings: CriticSettings,
        rng: np.random.Generator,
        temperature: float = 1.0,
    ) -> None:
        super().__init__()
        self.networks = networks
        self.space = space
        self.settings = settings
        self.rng = rng
        self.temperature = temperature
        self.target = copy.deepcopy(networks.members).requires_grad_(False)
        self.state_value = Ensemble(MEMBERS, networks.sizes, 0, self.bins)
        trained = [*networks.parameters(), *self.state_value.parameters()]
        self._optimizer = torch.optim.AdamW(trained, _LEARNING_RATE, fused=True)
        # Constant for the first half, and then falling to zero.
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda step: min(2 * (1 - step / settings.steps), 1)
        )

    @property
    def state(self) -> TrainingState:
        """All that `step` changes."""
        return TrainingState(self.state_dict, [self._optimizer], [self._schedule], self.rng)

    @abc.abstractmethod
    def losses(self, batch: Transitions, seen: Tensor, later: Tensor) -> tuple[Tensor, Tensor]:
        """Return the losses and the values of the data's edits, both [E, B], given standardised situations."""

    def step(self, batch: Transitions) -> dict[str, float]:
        """Take one step, and return its metrics."""
        scaler = self.networks.scaler
        seen = scaler.blurred(scaler(batch.situations))
        losses, values = self.losses(batch, seen, scaler(batch.later))
        loss = (losses * batch.shares.T).mean()
        imitation_loss = self._imitation_loss(batch, seen)
        if not loss.isfinite():
            raise UserError("The critic's loss is not finite. Lower conservatism, or check the data's actions.")
        self._optimizer.zero_grad()
        (loss + imitation_loss).backward()
        self._optimizer.step()
        self._schedule.step()
        with torch.no_grad():
            torch._foreach_lerp_(list(self.target.parameters()), list(self.networks.members.parameters()), _TARGET_RATE)
        return {"loss": loss.item(), "q": values.mean().item() - 1}

    def _imitation_loss(self, batch: Transitions, seen: Tensor) -> Tensor:
        """The squared error of the imitator's edits, in successful episodes alone."""
        assert self.networks.imitator
        succeeded = batch.returns > 0
        errors = self.networks.imitator(seen[succeeded])[:, :, 0] - batch.edits[succeeded]
        return errors.square().sum() / len(batch)


class IQL(Learner):
    """A state's value V is an expectile of the Q of the data's chunks. No other action enters any target."""

    @torch.no_grad()
    def q_targets(self, batch: Transitions, later: Tensor) -> Tensor:
        """Return r + discount * V(later situation), [E, B]."""
        return batch.rewards + batch.discounts * to_values(self.state_value(later))[:, :, 0].clamp(0, 1)

    def losses(self, batch: Transitions, seen: Tensor, later: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sum of V's loss and Q's."""
        with torch.no_grad():
            target_q = self.target(seen, batch.edits[:, None])[:, :, 0]  # [E, B, bins]
        value = self.state_value(seen)[:, :, 0]
        weights = expectile_weights(to_values(target_q) >= to_values(value), self.settings.expectile)
        q = self.networks.members(seen, batch.edits[:, None])[:, :, 0]
        q_errors = self._q_errors(q, self.q_targets(batch, later))
        return weights * self._value_errors(value, target_q) + q_errors, to_values(q.detach())

    def _value_errors(self, value: Tensor, target_q: Tensor) -> Tensor:
        return (target_q - value)[..., 0].square()

    def _q_errors(self, q: Tensor, targets: Tensor) -> Tensor:
        return (q[..., 0] - targets).square()


class DEAS(IQL):
    """IQL with histograms of returns, and cross-entropy in place of squared errors."""

    bins = 101

    def _value_errors(self, value: Tensor, target_q: Tensor) -> Tensor:
        return -(target_q.softmax(-1) * value.log_softmax(-1)).sum(-1)

    def _q_errors(self, q: Tensor, targets: Tensor) -> Tensor:
        return -(histogram(targets, *SUPPORT, self.bins) * q.log_softmax(-1)).sum(-1)


class CalQL(Learner):
    """Q-learning with a penalty on edits that the data do not hold. The actor is the policy, steered."""

    def losses(self, batch: Transitions, seen: Tensor, later: Tensor) -> tuple[Tensor, Tensor]:
        """Return the squared Bellman error plus the penalty."""
        with torch.no_grad():
            following = self.target(later, self._explored(len(batch), _TARGET_SAMPLES))[..., 0]  # [E, B, N]
            best = following.mean(0, keepdim=True).argmax(-1, keepdim=True)
            targets = batch.rewards + batch.discounts * following.take_along_dim(best, -1)[..., 0].clamp(0, 1)
        sampled = self._explored(len(batch), _PENALTY_SAMPLES)
        uniform = 2 * torch.rand_like(sampled) - 1
        values = self.networks.members(seen, torch.cat([batch.edits[:, None], uniform, sampled], 1))[..., 0]

        # The losses are taken for a reward of -1 a decision, as in the paper.
        unit = 1 / (1 - self.settings.discount)
        taken, of_uniform, of_sampled = (unit * values).split([1, _PENALTY_SAMPLES, _PENALTY_SAMPLES], -1)
        gap = conservative_gap(taken[..., 0], of_uniform, of_sampled, unit * batch.returns)
        bellman_error = (taken[..., 0] - unit * targets).square()
        penalty = _PENALTY_SCALE * self.settings.conservatism * gap
        return (bellman_error + penalty) / unit**2, values[..., 0].detach()

    def _explored(self, rows: int, count: int) -> Tensor:
        return torch.tensor(self.temperature * self.space.scatter(self.rng, rows, count)).clamp(-1, 1)


LEARNERS: dict[str, type[Learner]] = {"calql": CalQL, "iql": IQL, "deas": DEAS}
