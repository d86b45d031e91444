"""The algorithm: play with noisy edits, keep every decision, and learn from all of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from vla_rl._edits import propose
from vla_rl._settings.algorithms import OffPolicySettings, ReplaySettings
from vla_rl._support.errors import UserError
from vla_rl._support.memory import free_memory
from vla_rl._support.ranks import local_size
from vla_rl.algorithms._off_policy.experience import Origin, earlier_rows, gather_rows, origin_of, rows_of
from vla_rl.algorithms._off_policy.learner import Learner
from vla_rl.algorithms._off_policy.replay import Rows, no_rows
from vla_rl.algorithms._off_policy.td3 import TD3
from vla_rl.policies import Edited
from vla_rl.protocols import Actor, EpisodeSource
from vla_rl.types import Needs, RunInfo, ScoredEpisode

_COPIES = 3  # of the replay at an update's peak: as stored, joined with new rows, and standardised
_NARROWING_SUCCESSES = 6  # after which the noise has gone half of the way to `narrow_to`
_MAX_UPDATES = 5000  # in one iteration, however much old experience the first one finds


@dataclass(kw_only=True)
class FromReplay(ReplaySettings):
    """Plays an edited policy, and keeps the replay. A subclass says what learns from it."""

    needs = Needs(log_probs=False)

    @property
    def episodes_per_draw(self) -> int:
        """The most episodes that it asks for at once."""
        return self.episodes

    def setup(self, policy: Actor, run: RunInfo) -> None:
        """Give `policy` an editor, unless it has one, and fill the replay from `replay` and the demonstrations."""
        if self.replay and run.relabel:
            raise UserError("A reward that learns cannot pay another run's replay anew. Leave out algorithm.replay.")
        self.actor = self._with_editor(policy, run)
        self.actor.temperature = self.temperature
        self._check_memory()
        self._learner = self._new_learner()
        self._relabel = run.relabel
        self._origin = origin_of(self.actor, run)
        self._rows = no_rows(self.actor.sizes, self.actor.space.size)
        self._unlearned = 0  # decisions that have not yet had their share of updates
        if run.resumes:
            return
        for earlier_run in self.replay or ():
            self._keep(earlier_rows(earlier_run, self._origin))
        for demonstration in run.demonstrations() if run.demonstrations else ():
            self._keep(self._rows_of(demonstration))

    def iterate(self, source: EpisodeSource) -> dict[str, float]:
        """Play `episodes` episodes, update on the whole replay, and return metrics."""
        played = [scored for group in source.draw(self.episodes) for scored in group]
        for rows in gather_rows(played, self._rows_of):
            self._keep(rows)
        metrics: dict[str, float] = {"replay": len(self._rows), **self._study(played, source.rng)}
        if self._relabel and len(self._rows):
            self._rows = replace(self._rows, rewards=torch.as_tensor(self._relabel(self._rows.cues.numpy())).float())
        if self._rows.episodes < self.warmup or not self._has_a_lead() or not self._unlearned:
            return metrics

        if not self.actor.editor.scaler.is_fitted:
            self.actor.editor.scaler.fit(self._rows.situations)
        count = int(np.clip(self.updates * self._unlearned, 1, _MAX_UPDATES))
        self._unlearned = 0
        return metrics | self._learner.update(self.actor.editor, self._rows, count, source.rng)

    def state_dict(self) -> dict[str, Any]:
        """Return the replay, where it came from, the critics and the optimisers."""
        return {
            "replay": vars(self._rows),
            "origin": self._origin,
            "unlearned": self._unlearned,
            "critics": self._learner.state_dict(),
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self._learner.optimizers.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        self._rows = Rows.restored(state["replay"])
        self._narrow_noise()
        self._origin = Origin(state["origin"])
        self._unlearned = state["unlearned"]
        self._learner.load_state_dict(state["critics"])
        for name, optimizer in self._learner.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])

    def _narrow_noise(self) -> None:
        """Wide noise finds a first success. Later it only spoils episodes, and hides where the greedy policy fails."""
        rows = self._rows
        successes = int((rows.succeeds & ~rows.guided & (rows.remaining == 1)).sum())
        left = 0.5 ** (successes / _NARROWING_SUCCESSES)
        self.actor.temperature = self.temperature * (self.narrow_to + (1 - self.narrow_to) * left)

    def _editor(self) -> dict[str, Any]:
        """Return the design of the editor, as `Edited` takes it."""
        return {}

    def _new_learner(self) -> Learner:
        raise NotImplementedError

    def _rows_of(self, scored: ScoredEpisode) -> Rows:
        return rows_of(scored, self.actor)

    def _study(self, played: Sequence[ScoredEpisode], rng: np.random.Generator) -> dict[str, float]:
        """Take from new episodes whatever their rows do not hold, and return metrics."""
        return {}

    def _has_a_lead(self) -> bool:
        """Return whether there is anything to learn from."""
        return bool(self._rows.rewards.any())

    def _with_editor(self, policy: Actor, run: RunInfo) -> Edited:
        if run.observation is None:
            raise UserError("OffPolicy.setup needs run.observation, to learn the size of the policy's features.")
        if self.privileged and not run.privileged_size:
            raise UserError("algorithm.privileged needs a simulator that tells its true state. Leave it out.")
        if not isinstance(policy, Edited):
            sizes = propose(policy, run.observation, self.privileged).sizes
            return Edited(policy, sizes, self.edit_limits, self.privileged, _design=self._editor())
        if policy.design != self._editor():
            raise UserError("This policy's editor is of another algorithm or settings. Give those, or its base policy.")
        asked = {"privileged": self.privileged, "edit_limits": list(self.edit_limits or policy.space.limits)}
        for key, has in {"privileged": policy.privileged, "edit_limits": policy.space.limits}.items():
            if asked[key] != has:
                raise UserError(f"This policy's editor has {key}={has}. Give algorithm.{key} that value.")
        return policy

    def _check_memory(self) -> None:
        numbers = sum(self.actor.sizes) + self.actor.space.size
        needed = _COPIES * local_size() * self.replay_size * numbers * torch.float32.itemsize
        free = free_memory()
        if needed > free:
            raise UserError(
                f"A replay of {self.replay_size:,} decisions needs {needed / 1e9:.1f} GB of memory, and "
                f"{free / 1e9:.1f} GB is free. Lower algorithm.replay_size."
            )

    def _keep(self, rows: Rows) -> None:
        self._rows = (self._rows + rows).newest(self.replay_size)
        self._unlearned += len(rows)
        self._narrow_noise()


@dataclass(kw_only=True)
class OffPolicy(OffPolicySettings, FromReplay):
    """Learns a bounded edit of a frozen policy's chunks, with TD3 on a replay of all that it has seen.

    The policy needs only `sample`. If it offers `features(obs)`, the editor reads those beside the arm's state. Its
    weights never change: what plays and is saved is `actor`, which holds the policy and its editor.
    """

    def _new_learner(self) -> Learner:
        return TD3(self.actor, self)
