"""Distillation, as in DAgger: the student plays, and a teacher says what it would have done at each moment."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from vla_rl import checkpoint
from vla_rl._adapters.actor import actor_traits, check_sample
from vla_rl._adapters.imitation import imitator
from vla_rl._adapters.policy import learning_rate_of
from vla_rl._distributed import sharding
from vla_rl._edit_space import is_clipped
from vla_rl._nn.microbatch import Microbatch, microbatches
from vla_rl._settings.algorithms import DistillSettings
from vla_rl._support import ranks
from vla_rl._support.errors import UserError
from vla_rl.algorithms._optimizers import clipped_step, load_moments, moments, trained_by
from vla_rl.policies import Edited
from vla_rl.protocols import Actor, EpisodeSource
from vla_rl.types import Episode, Needs, Observation, RunInfo

_MAX_GRADIENT_NORM = 1.0
_TEACHER_BATCH = 16


class _Lessons(NamedTuple):
    """N moments as the student saw them, and the teacher's chunk for each."""

    images: dict[str, np.ndarray]
    state: np.ndarray
    instructions: np.ndarray
    chunks: np.ndarray  # [N, H, A]

    def observe(self, rows: np.ndarray) -> Observation:
        """Return these rows, without the simulator's truth."""
        images = {camera: frames[rows] for camera, frames in self.images.items()}
        return Observation(images, self.state[rows], self.instructions[rows].tolist(), np.zeros((len(rows), 2), int))


@dataclass(kw_only=True)
class Distill(DistillSettings):
    """Trains a policy's own weights to act as `teacher` does, in the states that the policy itself reaches.

    `teacher` is an actor, or where its checkpoint is. It may read the simulator's truth. The policy never does, and
    needs `imitation_loss`.
    """

    needs = Needs(images=True, log_probs=False)

    @property
    def episodes_per_draw(self) -> int:
        """The most episodes that it asks for at once."""
        return self.episodes

    def setup(self, policy: Any, run: RunInfo) -> None:
        """Open the teacher, check that it fits `policy`, and make the optimiser."""
        _check_run(policy, run)
        self._policy = policy
        self._student = imitator(policy)
        self._student.prepare_training()
        policy.temperature = self.temperature
        weights = [weight for weight in policy.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.Adam(weights, self.learning_rate or learning_rate_of(policy), fused=True)
        self._microbatch = Microbatch(self.microbatch_size or self.batch_size, "algorithm.microbatch_size")
        self._teacher = self._open_teacher(weights[0].device)
        assert run.observation
        self._check_teacher(run.observation)

    def iterate(self, source: EpisodeSource) -> dict[str, float]:
        """Play `episodes` episodes, have the teacher label them, take `steps` steps on those, and return metrics."""
        played = [episode for group in source.draw(self.episodes) for episode, _ in group]
        if len(played) < ranks.size():  # the budget's last few episodes leave some rank with none
            return {}
        # Only the rank that played an episode has its frames.
        lessons = self._label([episode for episode in played if episode.images or not self._policy.cameras])
        losses = []
        rate = self._optimizer.defaults["lr"]
        for step in range(self.steps):
            # The policy is about to play, so the rate falls to zero and the last steps leave no noise in it.
            self._optimizer.param_groups[0]["lr"] = rate * (1 - step / self.steps)
            rows = source.rng.integers(len(lessons.state), size=self.batch_size)[ranks.rank() :: ranks.size()]
            losses.append(self._step(lessons, rows))
        return {"imitation_loss": float(np.mean(losses)) * ranks.size()}

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return the optimiser's moments."""
        return moments(self._optimizer, "optimizer.")

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        """Go on from what `state_dict` returned."""
        load_moments(self._optimizer, state, "optimizer.")

    def _open_teacher(self, device: torch.device) -> Actor:
        if self.teacher is None:
            raise UserError("Say whom to learn from, as in algorithm.teacher=runs/rl.")
        if isinstance(self.teacher, str | os.PathLike):
            return checkpoint.load_policy(self.teacher, str(device))
        return self.teacher

    def _check_teacher(self, obs: Observation) -> None:
        teacher = actor_traits(self._teacher)
        student = actor_traits(self._policy)
        remedy = "Give a teacher that was trained from this policy."
        self._teacher.action_spec.check(self._policy.action_spec, "teacher's", "policy's", remedy)
        same_frames = teacher.framing == student.framing and teacher.image_size == student.image_size
        if self._teacher.cameras and not (same_frames and set(self._teacher.cameras) <= set(obs.images)):
            raise UserError(f"The teacher reads other cameras or frames than the policy does. {remedy}")
        taught = self._ask(obs).shape[1]
        horizon = self._student.horizon(obs)
        if taught != horizon:
            raise UserError(f"The teacher's chunks have {taught} actions, and the policy's {horizon}. {remedy}")

    def _label(self, episodes: Sequence[Episode]) -> _Lessons:
        """An episode's last moment is left out, since nothing was left to decide."""
        cameras = episodes[0].images
        lessons = _Lessons(
            images={name: np.concatenate([episode.images[name][:-1] for episode in episodes]) for name in cameras},
            state=np.concatenate([episode.state[:-1] for episode in episodes]),
            instructions=np.concatenate([[episode.instruction] * len(episode.steps) for episode in episodes]),
            chunks=np.empty(0),
        )
        privileged = np.concatenate([episode.privileged[:-1] for episode in episodes])
        chunks = [
            self._ask(replace(lessons.observe(rows), info={"privileged": privileged[rows]}))
            for rows in microbatches(np.arange(len(privileged)), _TEACHER_BATCH)
        ]
        return lessons._replace(chunks=np.concatenate(chunks))

    @torch.no_grad()
    def _ask(self, obs: Observation) -> np.ndarray:
        sample = self._teacher.sample(obs, True)
        check_sample(self._teacher, sample, len(obs.state))
        chunks = sample.actions.reshape(len(obs.state), -1, self._teacher.action_spec.size).astype(np.float32)
        return chunks.clip(-1, 1) if is_clipped(self._teacher.action_spec) else chunks

    def _step(self, lessons: _Lessons, rows: np.ndarray) -> float:
        def accumulate() -> float:
            self._optimizer.zero_grad()
            total = 0.0
            for part in microbatches(rows, self._microbatch.size):
                inputs = self._student.prepare(lessons.observe(part))
                loss = self._student.loss(inputs, lessons.chunks[part], during_rl=False)
                loss = loss.mean((1, 2)).sum() / self.batch_size
                sharding.backward(self._policy, loss)
                total += loss.item()
            return total

        loss = self._microbatch.run(accumulate, len(rows))
        sharding.sum_gradients(self._policy, trained_by(self._optimizer))
        clipped_step(self._optimizer, _MAX_GRADIENT_NORM, "policy")
        return loss


def _check_run(policy: Any, run: RunInfo) -> None:
    if isinstance(policy, Edited):
        raise UserError(
            "This policy has an editor, so it is the teacher. Give it as algorithm.teacher=, and as policy= the one "
            "that it was trained from."
        )
    if run.lagging:
        raise UserError("algorithm=distill needs a simulator. For an arm, record the teacher and clone that with sft.")
    if run.demonstrations:
        raise UserError("algorithm=distill learns from its teacher alone. Leave out demos=.")
