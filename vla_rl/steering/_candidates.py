"""The chunks that a critic is offered, and what it makes of them. The greedy chunk is always the first.

Shapes: B rows, N candidates, H actions in a chunk, A numbers in an action, D in an edit, E members of a critic.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vla_rl._adapters.actor import actor_traits, check_sample
from vla_rl._adapters.members import class_name
from vla_rl._edit_space import EditSpace
from vla_rl._support.errors import UserError
from vla_rl.critics import EditCritic
from vla_rl.protocols import Actor, Critic
from vla_rl.types import Observation

REFIT = "Train a critic for this policy with `vla-rl critic`."
_CANDIDATE_SEED_SHIFT = 40  # bits by which a candidate's number is moved before it is mixed into the episode's seed
_EDIT_STREAM = 2  # keeps these draws apart from the policy's own
_UPHILL = (0.15, 0.75)  # the lengths of the edits that follow the critic's slope


class Judged(NamedTuple):
    """Candidates, and their values."""

    chunks: np.ndarray  # [B, N, H, A]
    values: np.ndarray  # [E, B, N]
    costs: np.ndarray  # [B, N]: taken off a value, for a chunk that is unlike the critic's data


class Candidates:
    """Makes `count` chunks of `actor` for each row, and has `critic` judge them. Without one, all are worth 0."""

    def __init__(self, actor: Actor, critic: Critic | None, count: int) -> None:
        self._actor = actor
        self._critic = critic
        self._count = count
        self._space = EditSpace(actor.action_spec)
        self._shares_pass = isinstance(critic, EditCritic) and critic.reads_through(actor)

    def judge(self, obs: Observation) -> Judged:
        """Return the candidates for these rows."""
        if isinstance(self._critic, EditCritic):
            return self._climb(obs, self._critic)
        greedy = self._ask(obs, greedy=True)
        if self._critic is None:
            chunks = self._space.apply(greedy[:, None], self._scattered(obs, self._count))
            return Judged(chunks, np.zeros((1, *chunks.shape[:2])), np.zeros(chunks.shape[:2]))

        samples = self._samples(obs, self._count // 2)
        edited = self._space.apply(greedy[:, None], self._scattered(obs, self._count - samples.shape[1]))
        chunks = np.concatenate([edited, samples], axis=1)
        values = np.asarray(self._critic.q(obs, chunks))
        if values.shape != chunks.shape[:2] or not np.isfinite(values).all():
            raise UserError(f"The critic must give one finite value for each chunk, {list(chunks.shape[:2])}. {REFIT}")
        return Judged(chunks, values[None], np.zeros(values.shape))

    def check_horizon(self, horizon: int) -> None:
        """Refuse chunks of another length than the critic's."""
        if self._critic is not None and horizon != self._critic.horizon:
            raise UserError(
                f"The critic judges chunks of {self._critic.horizon}, and the policy's have {horizon}. {REFIT}"
            )

    def _climb(self, obs: Observation, critic: EditCritic) -> Judged:
        """Search around what successes did. Half of the edits are random, and the rest follow the slope they show.

        This critic sees a chunk only as an edit, so it is offered no samples: it could not see what else they change.
        """
        proposal = critic.look(obs)
        greedy = proposal.chunks if self._shares_pass else self._ask(obs, greedy=True)
        imitated = critic.imitated(proposal)
        centre = self._space.between(greedy, imitated)[:, None]  # [B, 1, D]

        def around_centre(steps: np.ndarray) -> np.ndarray:
            return self._space.apply(greedy[:, None], (centre + steps).clip(-1, 1))

        edits = self._scattered(obs, self._count // 2 + 1)
        scattered = around_centre(edits)
        mean_values = critic.members(proposal, scattered).mean(0)
        gains = mean_values - mean_values[:, :1]
        slope = (np.linalg.pinv(edits) @ gains[..., None])[..., 0]  # [B, D], by least squares
        direction = slope / (np.linalg.norm(slope, axis=1, keepdims=True) + 1e-12)
        lengths = self._temperature * np.linspace(*_UPHILL, self._count - edits.shape[1], dtype=np.float32)
        uphill = around_centre(lengths[:, None] * direction[:, None])

        chunks = np.concatenate([greedy[:, None], scattered[:, 1:], uphill], axis=1)
        values = critic.members(proposal, chunks)
        return Judged(chunks, values, critic.edit_costs(imitated, chunks, values))

    @property
    def _temperature(self) -> float:
        return actor_traits(self._actor).temperature

    def _scattered(self, obs: Observation, count: int) -> np.ndarray:
        """Return edits [B, count, D], from each row's own key. The first is none."""
        edits = np.array(
            [self._space.scatter(np.random.default_rng([*key, _EDIT_STREAM]), count) for key in obs.keys.tolist()]
        )
        edits[:, 0] = 0
        return (self._temperature * edits).clip(-1, 1)

    def _ask(self, obs: Observation, greedy: bool) -> np.ndarray:
        rows = len(obs.state)
        sample = self._actor.sample(obs, greedy)
        check_sample(self._actor, sample, rows)
        chunks = sample.actions.reshape(rows, -1, self._actor.action_spec.size)
        self.check_horizon(chunks.shape[1])
        return chunks

    def _samples(self, obs: Observation, count: int) -> np.ndarray:
        """Return [B, count, H, A]. An actor that cannot draw several at once is asked again, with other seeds."""
        draw_several = actor_traits(self._actor).candidates
        if draw_several:
            chunks = draw_several(obs, count)
            self._check_samples(chunks, len(obs.state), count)
            return chunks
        reseeded = [replace(obs, keys=obs.keys ^ [number << _CANDIDATE_SEED_SHIFT, 0]) for number in range(count)]
        return np.stack([self._ask(each, greedy=False) for each in reseeded], axis=1)

    def _check_samples(self, chunks: np.ndarray, rows: int, count: int) -> None:
        method = f"{class_name(self._actor)}.candidates"
        size = self._actor.action_spec.size
        expected = f"[B, count, H, A] = [{rows}, {count}, H, {size}]"
        if not isinstance(chunks, np.ndarray):
            raise UserError(f"{method} must return a NumPy array {expected}, not a {type(chunks).__name__}.")
        if chunks.ndim != 4 or chunks.shape != (rows, count, chunks.shape[2], size):
            raise UserError(f"{method} returned shape {list(chunks.shape)}, not {expected}.")
        if not np.isfinite(chunks).all():
            raise UserError(f"{method} returned NaN or infinity. The chunks must be finite.")
        self.check_horizon(chunks.shape[2])
