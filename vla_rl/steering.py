"""Value-guided steering: draw several chunks from a frozen actor, and let a critic pick one."""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import softmax

from vla_rl._adapters.actor import actor_traits, check_sample, framing_of
from vla_rl._adapters.critic import check_critic, critic_image_size
from vla_rl._adapters.members import class_name
from vla_rl._settings.fields import checked
from vla_rl._settings.steering import SteeringSettings
from vla_rl._support.errors import UserError
from vla_rl._support.framing import Framing
from vla_rl.critics import QCritic
from vla_rl.policies import Mini
from vla_rl.protocols import Actor, Critic
from vla_rl.types import Observation, Sample

__all__ = ["Steered"]

_REFIT = "Train a critic for this policy with `vla-rl critic`."
_CANDIDATE_SEED_SHIFT = 40  # bits by which a candidate's number is moved before it is mixed into the episode's seed


class Steered:
    """An actor that draws `candidates` chunks from `actor`, and runs the one that `critic` picks.

    `beta` is the temperature of a softmax over the critic's values, and 0 takes the best. Without a critic the pick is
    random, as a control. The actions carry no log-probability, so RL cannot train on them.
    """

    @checked(SteeringSettings)
    def __init__(
        self,
        actor: Actor,
        critic: Critic | None,
        candidates: int = SteeringSettings.candidates,
        beta: float = SteeringSettings.beta,
    ) -> None:
        self._actor = actor
        self._traits = actor_traits(actor)
        self._critic = critic
        self._count = candidates
        self._beta = beta

        self.action_spec = actor.action_spec
        self.cameras = tuple(actor.cameras)
        self.horizon = self._traits.horizon
        self.instructions = self._traits.instructions
        self.framing = self._traits.framing.to_json() if self._traits.framing else None
        self.trained_on = self._traits.trained_on
        self.needs_simulator = self._traits.needs_simulator
        if self._traits.resolved_settings is not None:
            self.resolved_settings = self._traits.resolved_settings
        self.decoding = f"a random one of {candidates}"
        image_size = self._traits.image_size

        if critic is not None:
            check_critic(critic)
            critic.action_spec.check(actor.action_spec, "critic's", "policy's", _REFIT)
            self._check_horizon(self.horizon or critic.horizon)
            _check_framings(self._traits.framing, framing_of(critic), critic.cameras)
            self.cameras = tuple(dict.fromkeys((*actor.cameras, *critic.cameras)))
            image_size = image_size or critic_image_size(critic)
            self.horizon = critic.horizon
            self.decoding = f"softmax pick of {candidates}" if beta else f"best of {candidates}"
        if image_size:
            self.image_size = image_size
        self._shares_backbone = isinstance(critic, QCritic) and critic.shares_backbone_with(actor)

    @torch.no_grad()
    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Return the picked chunk for each row. Candidates are always sampled, whatever `greedy` says."""
        if self._shares_backbone:  # one pass serves the candidates and their values
            assert isinstance(self._actor, Mini) and isinstance(self._critic, QCritic)
            features = self._actor.features_of(self._actor.prepare_inputs(obs))
            chunks = self._actor.draw_chunks({"features": features}, obs.keys, self._count, False).actions  # type: ignore[dict-item]
            values = self._critic.q_of_features(features, chunks)
        else:
            chunks = self._draw_candidates(obs)
            self._check_horizon(chunks.shape[2])
            values = np.zeros(chunks.shape[:2]) if self._critic is None else np.asarray(self._critic.q(obs, chunks))
        _check_variety(chunks, obs)
        if values.shape != chunks.shape[:2] or not np.isfinite(values).all():
            raise UserError(f"The critic must give one finite value for each chunk, {list(chunks.shape[:2])}. {_REFIT}")
        return Sample(chunks[np.arange(len(chunks)), self._pick(values, obs.keys)])

    def check_tasks(self, tasks: list[str]) -> None:
        """Refuse the tasks that the steered actor refuses."""
        self._traits.check_tasks(tasks)

    def _draw_candidates(self, obs: Observation) -> np.ndarray:
        """Return [B, N, H, A]. An actor that cannot draw several at once is asked again, with other seeds."""
        rows = len(obs.state)
        if self._traits.candidates:
            chunks = self._traits.candidates(obs, self._count)
            self._check_candidates(chunks, rows)
            return chunks
        drawn = []
        for candidate in range(self._count):
            keys = obs.keys ^ [candidate << _CANDIDATE_SEED_SHIFT, 0]
            sample = self._actor.sample(replace(obs, keys=keys), False)
            check_sample(self._actor, sample, rows)
            drawn.append(sample.actions.reshape(rows, -1, self.action_spec.size))
        return np.stack(drawn, axis=1)

    def _pick(self, values: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Return a candidate's index for each row. A random pick depends only on the row's own key."""
        if self._critic is not None and self._beta == 0:
            return values.argmax(axis=1)
        probabilities = softmax(values.astype(np.float64) / (self._beta or 1), axis=1)
        picks = []
        for key, row in zip(keys.tolist(), probabilities, strict=True):
            picks.append(np.random.default_rng([*key, 1]).choice(self._count, p=row))
        return np.array(picks)

    def _check_candidates(self, chunks: np.ndarray, rows: int) -> None:
        method = f"{class_name(self._actor)}.candidates"
        expected = f"[B, count, H, A] = [{rows}, {self._count}, H, {self.action_spec.size}]"
        if not isinstance(chunks, np.ndarray):
            raise UserError(f"{method} must return a NumPy array {expected}, not a {type(chunks).__name__}.")
        if chunks.ndim != 4 or chunks.shape != (rows, self._count, chunks.shape[2], self.action_spec.size):
            raise UserError(f"{method} returned shape {list(chunks.shape)}, not {expected}.")
        if not np.isfinite(chunks).all():
            raise UserError(f"{method} returned NaN or infinity. The chunks must be finite.")

    def _check_horizon(self, horizon: int) -> None:
        if self._critic is not None and horizon != self._critic.horizon:
            raise UserError(
                f"The critic judges chunks of {self._critic.horizon}, and the policy's have {horizon}. {_REFIT}"
            )


def _check_framings(policys: Framing | None, critics: Framing | None, cameras: tuple[str, ...]) -> None:
    """The critic gets the policy's frames, so the two must show the same part of the scene."""
    whole = Framing(1)
    if not (policys or whole).shows_the_same(critics or whole, cameras):
        raise UserError(f"The critic and the policy crop, pad or turn their frames differently. {_REFIT}")


def _check_variety(chunks: np.ndarray, obs: Observation) -> None:
    """Only episodes' first decisions are looked at: later on, a confident token head may well agree with itself."""
    is_first = obs.keys[:, 1] == 0
    if is_first.any() and not np.ptp(chunks[is_first], axis=1).any():
        raise UserError(
            "The policy drew the same chunk every time, so there is nothing to pick. Steer a stochastic one."
        )
