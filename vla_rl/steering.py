"""Value-guided steering: draw several chunks from a frozen actor, and let a critic pick one."""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import softmax

from vla_rl._support.errors import UserError, check_count, check_number
from vla_rl.critics import QCritic
from vla_rl.policies import Mini
from vla_rl.protocols import Actor, Critic
from vla_rl.types import Observation, Sample

__all__ = ["Steered"]

MAX_CANDIDATES = 1024
_REFIT = "Train a critic for this policy with `vla-rl critic`."


class Steered:
    """Only an `Actor`: its actions are not the policy's own draws, so they carry no log-probability and train nothing.

    `beta` is the softmax's temperature, and 0 takes the best. Without a critic the pick is random, as a control.
    """

    def __init__(self, actor: Actor, critic: Critic | None, candidates: int = 16, beta: float = 0.0) -> None:
        check_count("candidates", candidates, 2, MAX_CANDIDATES)
        check_number("beta", beta)
        self._actor, self._critic, self._count, self._beta = actor, critic, candidates, beta
        self.action_spec, self.trained_on = actor.action_spec, getattr(actor, "trained_on", {})
        self.cameras = tuple(dict.fromkeys((*actor.cameras, *(critic.cameras if critic else ()))))
        self.decoding = f"{'a random one' if critic is None else 'softmax pick' if beta else 'best'} of {candidates}"
        if size := getattr(actor, "image_size", getattr(critic, "image_size", None)):
            self.image_size = size
        if critic:
            self.horizon = critic.horizon
            critic.action_spec.check(actor.action_spec, "critic's", "policy's", _REFIT)
            self._check_horizon(getattr(actor, "horizon", critic.horizon))
        self._shared = isinstance(actor, Mini) and isinstance(critic, QCritic) and _same_backbone(actor, critic.policy)

    @torch.no_grad()
    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Candidates are always sampled, whatever `greedy` says."""
        if self._shared:
            assert isinstance(self._actor, Mini) and isinstance(self._critic, QCritic)
            features = self._actor.features_of(self._actor.prepare_inputs(obs))
            chunks = self._actor.draw_chunks({"features": features}, obs.keys, self._count, False).actions  # type: ignore[dict-item]
            values = self._critic._q(features, chunks)
        else:
            chunks = self._candidates(obs)
            self._check_horizon(chunks.shape[2])
            values = np.asarray(self._critic.q(obs, chunks)) if self._critic else np.zeros(chunks.shape[:2])
        first = obs.keys[:, 1] == 0  # later on, a confident token head may well agree with itself
        if first.any() and not np.ptp(chunks[first], axis=1).any():
            raise UserError(
                "The policy drew the same chunk every time, so there is nothing to pick. Steer a stochastic one."
            )
        if values.shape != chunks.shape[:2] or not np.isfinite(values).all():
            raise UserError(f"The critic must give one finite value for each chunk, {list(chunks.shape[:2])}. {_REFIT}")
        picks = values.argmax(1)
        if self._beta or self._critic is None:
            rows = zip(obs.keys.tolist(), softmax(values.astype(np.float64) / (self._beta or 1), 1), strict=True)
            picks = np.array([np.random.default_rng([*key, 1]).choice(self._count, p=shares) for key, shares in rows])
        return Sample(chunks[np.arange(len(chunks)), picks])

    def check_tasks(self, tasks: list[str]) -> None:
        if hasattr(self._actor, "check_tasks"):
            self._actor.check_tasks(tasks)

    def _candidates(self, obs: Observation) -> np.ndarray:
        """[B, K, H, A]. An actor that cannot draw several at once is asked again, with other seeds."""
        if hasattr(self._actor, "candidates"):
            return self._actor.candidates(obs, self._count)
        batches = (replace(obs, keys=obs.keys ^ [turn << 40, 0]) for turn in range(self._count))
        return np.stack([self._actor.sample(batch, False).actions for batch in batches], 1)

    def _check_horizon(self, horizon: int) -> None:
        if self._critic and horizon != self._critic.horizon:
            raise UserError(
                f"The critic judges chunks of {self._critic.horizon}, and the policy's have {horizon}. {_REFIT}"
            )


def _same_backbone(first: Mini, second: Mini) -> bool:
    ours, theirs = ({k: v for k, v in p.state_dict().items() if not k.startswith("head.")} for p in (first, second))
    alike = all(
        first.config[key] == second.config[key] for key in ("cameras", "image_size", "instructions", "text_encoder")
    )
    return (
        alike
        and ours.keys() == theirs.keys()
        and all(value.equal(theirs[name].to(value)) for name, value in ours.items())
    )
