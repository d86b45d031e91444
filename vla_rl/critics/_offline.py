"""Three ways to learn Q from a fixed set of transitions."""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vla_rl._nn.hl_gauss import histogram
from vla_rl._support.errors import UserError
from vla_rl.critics._critic import SUPPORT, QCritic, decode, value_network
from vla_rl.critics._transitions import Transitions

BINS = {"calql": 1, "iql": 1, "deas": 101}
_BATCH, _LEARNING_RATE, _TARGET_RATE = 256, 1e-3, 0.02
_SAMPLES = 4  # of each kind, for Cal-QL
_FEATURE_NOISE = 0.1


def expectile_weights(higher: Tensor, expectile: float) -> Tensor:
    return torch.where(higher, expectile, 1 - expectile)


def conservative_gap(taken: Tensor, uniform: Tensor, sampled: Tensor, returns: Tensor) -> Tensor:
    """Cal-QL: other actions' values above the data's. The policy's own are not pushed below what the data earned."""
    return torch.cat([uniform, sampled.maximum(returns[:, None])], -1).logsumexp(-1) - taken


class Learner:
    def __init__(
        self,
        critic: QCritic,
        method: str,
        discount: float,
        expectile: float,
        conservatism: float,
        rng: np.random.Generator,
    ) -> None:
        self._rng = rng
        self._critic, self._method, self._expectile, self._conservatism = critic, method, expectile, conservatism
        self._unit = 1 / (1 - discount)  # Cal-QL's weight is for a reward of -1 a decision, not for scaled returns
        self._target = copy.deepcopy(critic.twins).requires_grad_(False)
        self._value = value_network(critic.policy.config["width"], BINS[method]).to(critic.policy.action_scaling.device)

    def train(self, data: Transitions, steps: int) -> Iterator[dict[str, float]]:
        twins = self._critic.twins
        optimizer = torch.optim.AdamW([*twins.parameters(), *self._value.parameters()], _LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(2 * (1 - step / steps), 1))
        for _ in range(steps):
            batch = data[self._rng.integers(len(data.rewards), size=_BATCH)]
            # Without noise, the features of a frame would name its episode, and Q would have no need of the action.
            features = batch.features + _FEATURE_NOISE * torch.randn_like(batch.features)
            outputs = twins(features, batch.chunks[:, None])[:, :, 0]
            loss = (self._calql if self._method == "calql" else self._detached)(batch, features, outputs)
            if not loss.isfinite():
                raise UserError("The critic's loss is not finite. Lower conservatism, or check the data's actions.")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            torch._foreach_lerp_(
                list(self._target.parameters()), [p.detach() for p in twins.parameters()], _TARGET_RATE
            )
            yield {"loss": loss.item(), "q": decode(outputs).mean().item()}

    def _detached(self, batch: Transitions, features: Tensor, outputs: Tensor) -> Tensor:
        """IQL, or with histograms DEAS. No action but the data's enters any target."""
        with torch.no_grad():
            targets = batch.rewards + batch.discounts * decode(self._value(batch.following))
            both = self._target(features, batch.chunks[:, None])[:, :, 0]
            lower = both[decode(both).argmin(0), torch.arange(len(features))]
        value = self._value(features)
        weights = expectile_weights(decode(lower) >= decode(value), self._expectile)
        if self._method == "iql":
            return (weights * (lower - value)[:, 0].square()).mean() + (outputs[..., 0] - targets).square().mean()
        wanted = histogram(targets, *SUPPORT, outputs.shape[-1])
        value_loss = weights * F.cross_entropy(value, lower.softmax(-1), reduction="none")
        return value_loss.mean() - (wanted * outputs.log_softmax(-1)).sum(-1).mean()

    def _calql(self, batch: Transitions, features: Tensor, outputs: Tensor) -> Tensor:
        """The actor is the frozen policy that will be steered."""
        with torch.no_grad():
            now, later = (self._sampled(states) for states in (batch.features, batch.following))
            best = decode(self._target(batch.following, later)).amin(0).amax(1)
            targets = batch.rewards + batch.discounts * best.clamp(-1, 0)
        others = self._unit * decode(
            self._critic.twins(features, torch.cat([2 * torch.rand_like(now) - 1, now, later], 1))
        )
        taken = self._unit * outputs[..., 0]
        gap = conservative_gap(taken, others[..., :_SAMPLES], others[..., _SAMPLES:], self._unit * batch.returns)
        return ((taken - self._unit * targets).square() + self._conservatism * gap).mean() / self._unit**2

    def _sampled(self, features: Tensor) -> Tensor:
        policy = self._critic.policy
        centre, spread = policy.action_scaling
        drawn = policy.head.draw(features, self._rng, policy.temperature, _SAMPLES)[0]
        return ((centre + spread * drawn).clamp(-1, 1) - centre) / spread
