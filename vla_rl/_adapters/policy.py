"""Any trainable policy's optional members, and the trial of its `sample` and `score` before training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._adapters.actor import actor_traits, check_sample
from vla_rl._adapters.members import class_name, require_members
from vla_rl._support.errors import UserError
from vla_rl.protocols import Policy
from vla_rl.types import Observation, Sample, Score

_REQUIRED = {
    "temperature": "a number, at first 1.0, that widens its distribution",
    "rl_parameters()": "which yields the weights to train",
    "state_dict()": "which saving needs: derive it from torch.nn.Module",
}
_DEFAULT_LEARNING_RATE = 3e-4
_AGREEMENT = 1e-2  # between log-probabilities from `sample` and from `score`, in nats


@dataclass(frozen=True)
class PolicyTraits:
    """The optional members of `protocols.Policy`."""

    learning_rate: float
    scores_exactly: bool
    prepare_training: Callable[[], None]
    repeated_layers: Callable[[], list[nn.Module]]
    features: Callable[[Observation], Tensor | np.ndarray] | None


def policy_traits(policy: Policy) -> PolicyTraits:
    """Check that `policy` can be trained, and return what else it offers."""
    if not actor_traits(policy).can_learn:
        raise UserError(
            f"{class_name(policy)} lacks `score(trace)`, so it cannot be trained by this algorithm. Use "
            "algorithm=off_policy, which needs none, or see vla_rl.protocols.Policy."
        )
    require_members(policy, "Policy", _REQUIRED)
    return PolicyTraits(
        learning_rate=learning_rate_of(policy),
        scores_exactly=getattr(policy, "scores_exactly", True),
        prepare_training=getattr(policy, "prepare_training", lambda: None),
        repeated_layers=getattr(policy, "repeated_layers", list),
        features=getattr(policy, "features", None),
    )


def learning_rate_of(policy: Any) -> float:
    """Return the optional `rl_learning_rate`."""
    return getattr(policy, "rl_learning_rate", _DEFAULT_LEARNING_RATE)


@torch.no_grad()
def features_of(policy: Any, obs: Observation) -> np.ndarray:
    """Return the optional `features(obs)` as float32 [B, F], or refuse what it gave."""
    method = f"{class_name(policy)}.features"
    features = torch.as_tensor(policy.features(obs)).float().cpu().numpy()
    if features.ndim != 2 or len(features) != len(obs.state):
        raise UserError(f"{method} returned the shape {list(features.shape)}, not [B, F] = [{len(obs.state)}, F].")
    if not np.isfinite(features).all():
        raise UserError(f"{method} returned NaN or infinity. It must be finite.")
    return features


def greedy_with_features(actor: Any, obs: Observation) -> tuple[np.ndarray, np.ndarray]:
    """Return any actor's greedy chunks [B, H, A] and features [B, F]. F is 0 if it offers none."""
    if _decides_in_one_pass(actor):
        return actor.greedy_with_features(obs)
    rows = len(obs.state)
    sample = actor.sample(obs, True)
    check_sample(actor, sample, rows)
    features = features_of(actor, obs) if has_features(actor) else np.empty((rows, 0), np.float32)
    return sample.actions.reshape(rows, -1, actor.action_spec.size), features


def has_features(actor: Any) -> bool:
    """Return whether it offers the optional `features(obs)`."""
    return callable(getattr(actor, "features", None))


def _decides_in_one_pass(actor: Any) -> bool:
    """A built-in policy does, unless a subclass has written its own `sample` or `features`."""
    for ancestor in type(actor).__mro__:
        if "greedy_with_features" in vars(ancestor):
            return True
        if "sample" in vars(ancestor) or "features" in vars(ancestor):
            return False
    return False


def try_policy(policy: Policy, obs: Observation) -> Sample:
    """Sample once and score the draw, refuse a policy that breaks the protocol, and return the sample."""
    name = class_name(policy)
    if not any(parameter.requires_grad for parameter in policy.rl_parameters()):
        raise UserError(f"{name}.rl_parameters() must yield at least one weight that requires a gradient.")
    with torch.no_grad():
        sample = policy.sample(obs, False)
    check_sample(policy, sample, len(obs.state))
    log_prob = _checked_draw(f"{name}.sample", sample)
    score = policy.score(sample.trace)
    _check_score(f"{name}.score", score, log_prob.shape)
    gap = np.abs(score.log_prob.detach().float().cpu().numpy() - log_prob).max()
    if policy_traits(policy).scores_exactly and gap > _AGREEMENT:
        raise UserError(
            f"{name}.score differs from the `log_prob` of its own sample by {gap:.2g}. They must agree: look for "
            "dropout, or a temperature used in only one. If rounding is the cause, set `scores_exactly = False`."
        )
    return sample


def _checked_draw(method: str, sample: Sample) -> np.ndarray:
    rows = len(sample.actions)
    if not isinstance(sample.log_prob, np.ndarray) or sample.log_prob.ndim != 3 or len(sample.log_prob) != rows:
        raise UserError(f"{method} must return `log_prob` as a NumPy array [B, K, A] when it is not greedy.")
    if not np.isfinite(sample.log_prob).all():
        raise UserError(f"{method} returned a `log_prob` that holds NaN or infinity. It must be finite.")
    if not sample.trace:
        raise UserError(f"{method} must return a `trace`, with all that `score` needs, when it is not greedy.")
    for key, values in sample.trace.items():
        if not isinstance(values, np.ndarray) or values.shape[:1] != (rows,):
            raise UserError(f"{method} must return `trace[{key!r}]` as a NumPy array [B, ...], where B is {rows}.")
    return sample.log_prob


def _check_score(method: str, score: Score, shape: tuple[int, ...]) -> None:
    if not isinstance(score, Score):
        raise UserError(f"{method} must return a vla_rl.types.Score, not a {type(score).__name__}.")
    for member, values in (("log_prob", score.log_prob), ("entropy", score.entropy)):
        if not isinstance(values, Tensor):
            raise UserError(f"{method} must return `{member}` as a torch tensor, not a {type(values).__name__}.")
        if values.shape != shape:
            raise UserError(
                f"{method} returned `{member}` of shape {list(values.shape)}, not [B, K, A] = {list(shape)}."
            )
        if not values.isfinite().all():
            raise UserError(f"{method} returned a `{member}` that holds NaN or infinity. It must be finite.")
    if not score.log_prob.requires_grad:
        raise UserError(f"{method} returned a `log_prob` with no gradient. Leave out torch.no_grad and detach there.")
