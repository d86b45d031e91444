"""Any policy's imitation loss, and the check of what it returns."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl._adapters.actor import actor_traits, check_sample
from vla_rl._adapters.members import class_name, require_members
from vla_rl._support.errors import UserError
from vla_rl.types import Observation

_REQUIRED = {"imitation_loss(obs, actions)": "which returns the loss [B, H, A] on demonstrated chunks"}


class Imitator:
    """A policy that learns from demonstrations through the protocol's `imitation_loss(obs, actions)`."""

    encodes_once = False
    """Whether `prepare` does so much of the work that cloning should keep its result for every frame."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self._horizon = actor_traits(policy).horizon

    def prepare_training(self) -> None:
        """Let the policy get ready to be trained, if it has anything to do."""
        if hasattr(self.policy, "prepare_training"):
            self.policy.prepare_training()

    def horizon(self, obs: Observation) -> int:
        """Return H. A policy that does not state it is asked for a chunk on `obs`."""
        if self._horizon is None:
            with torch.no_grad():
                sample = self.policy.sample(obs, True)
            check_sample(self.policy, sample, len(obs.state))
            self._horizon = sample.actions.shape[1] if sample.actions.ndim == 3 else 1
        return self._horizon

    def prepare(self, obs: Observation) -> Any:
        """Return the inputs of `loss`, after any work in which no trained weight takes part."""
        return obs

    def loss(self, inputs: Any, actions: np.ndarray, during_rl: bool) -> Tensor:
        """Return the loss [B, H, A] on demonstrated `actions` of that shape, in the environment's units."""
        method = f"{class_name(self.policy)}.imitation_loss"
        loss = self.policy.imitation_loss(inputs, actions)
        if not isinstance(loss, Tensor):
            raise UserError(f"{method} must return a torch tensor [B, H, A], not a {type(loss).__name__}.")
        if loss.shape != actions.shape:
            raise UserError(
                f"{method} returned shape {list(loss.shape)}, not [B, H, A] = {list(actions.shape)}. "
                "Return a loss for each number, with no mean or sum: some actions of a chunk do not count."
            )
        if not loss.isfinite().all():
            raise UserError(
                f"{method} returned NaN or infinity. It must be finite. If it was at first, lower the learning rate."
            )
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise UserError(f"{method} returned a loss with no gradient. Compute it from the weights, in torch.")
        return loss.float()

    def try_once(self, obs: Observation, actions: np.ndarray) -> None:
        """Refuse a faulty `imitation_loss` now. No gradient is taken, and torch's generators are put back."""
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(devices):
            self.loss(self.prepare(obs), actions, during_rl=True)


class _BuiltInImitator(Imitator):
    """A built-in policy, which splits off its frozen work, and may train fewer weights under RL."""

    def __init__(self, policy: Any) -> None:
        super().__init__(policy)
        self.encodes_once = policy.encodes_once

    def prepare(self, obs: Observation) -> Any:
        with torch.no_grad(), self.policy.precision():
            return self.policy.prepare_inputs(obs)

    def loss(self, inputs: Any, actions: np.ndarray, during_rl: bool) -> Tensor:
        return self.policy.loss_on_inputs(inputs, actions, during_rl)

    def try_once(self, obs: Observation, actions: np.ndarray) -> None:
        pass  # the policy contract's tests cover it, and a large model's pass is dear


def imitator(policy: Any) -> Imitator:
    """Check that `policy` can learn from demonstrations, and return the way to make it."""
    actor_traits(policy)
    if _is_built_in(policy):
        return _BuiltInImitator(policy)
    require_members(policy, "Policy", _REQUIRED)
    if not isinstance(policy, torch.nn.Module):
        raise UserError(f"{class_name(policy)} must be a torch.nn.Module, so that its weights can be trained.")
    return Imitator(policy)


def _is_built_in(policy: Any) -> bool:
    """A subclass of a built-in policy that writes its own `imitation_loss` does not count."""
    for ancestor in type(policy).__mro__:
        if "loss_on_inputs" in vars(ancestor):
            return True
        if "imitation_loss" in vars(ancestor):
            return False
    return False
