"""A run's policy, algorithm and reward: how they are checked, set up, saved and resumed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from vla_rl import checkpoint
from vla_rl._adapters.algorithm import algorithm_traits
from vla_rl._adapters.members import checked_metrics, class_name
from vla_rl._adapters.policy import features_of, has_features, policy_traits, try_policy
from vla_rl._adapters.reward import RewardAdapter
from vla_rl._distributed import sharding
from vla_rl._imitation import demonstrations
from vla_rl._learning._demonstrations import demonstrated_episodes
from vla_rl._learning._pass_limit import limit_noted, microbatch_limit
from vla_rl._learning._state import pack_states, unpack_states
from vla_rl._nn.resources import Resources
from vla_rl._settings.data import Data
from vla_rl._support import ranks
from vla_rl._support.errors import UserError
from vla_rl._support.files import exclusive
from vla_rl.protocols import Algorithm, Policy, Reward
from vla_rl.types import Needs, Observation, RunInfo, ScoredEpisode

if TYPE_CHECKING:
    from vla_rl._learning._source import Source

Losses = Callable[[np.random.Generator], Iterator[torch.Tensor]]


@dataclass
class RunState:
    """What `latest/` holds as JSON, beside the tensors."""

    metrics: list[dict[str, Any]] = field(default_factory=list)  # a row for each iteration
    episodes: int = 0  # played for training
    best: dict[str, Any] | None = None  # the `rank` and `iteration` of the checkpoint
    warning: str | None = None
    notes: dict[str, Any] = field(default_factory=dict)  # whatever the command and its source must remember


class Learner:
    """Checks its parts when it is made. As a context manager, it holds the run's folder against other processes."""

    def __init__(
        self, policy: Policy, algorithm: Algorithm, reward: Reward, out: Path, *, seed: int, resume: bool
    ) -> None:
        self.policy: Any = policy  # after `set_up`, the algorithm's own actor if it has one
        self.algorithm = algorithm
        self.reward = RewardAdapter(reward)
        self.out = out
        self.seed = seed
        self.feature_size = 0
        self.state = RunState()
        self.resources = Resources(out)
        self._demos: Data | None = None  # for a replay
        self._stack = ExitStack()
        self._latest = out / "latest" / checkpoint.FILE
        self.resumes = resume and self._latest.exists()

        if self.needs.log_probs:
            policy_traits(policy)
        checkpoint.check_savable(policy)
        self.reward.bind(algorithm)
        if resume and not self.resumes and (out / "checkpoint").exists():
            raise UserError(
                f"{out} has a checkpoint but no latest/ to resume from, and starting again would overwrite it. "
                f"Start a new run from it, with policy={out} and another out=."
            )

    def __enter__(self) -> Self:
        if ranks.leads():
            self._stack.enter_context(exclusive(self.out / "latest", wait=False))
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    @property
    def needs(self) -> Needs:
        """What the algorithm asks of the run."""
        return algorithm_traits(self.algorithm).needs

    @property
    def needs_features(self) -> bool:
        """Whether episodes are to carry the policy's features."""
        return self.needs.features and has_features(self.policy)

    def demonstrations(self, demos: Data | None, takeovers: bool = False) -> Losses | None:
        """Read `demos`, and return the imitation loss on them. With `takeovers`, an operator may supply others.

        An algorithm that needs no log-probabilities gets them as episodes, in `set_up`, and there is no loss.
        """
        weight = algorithm_traits(self.algorithm).imitation
        if (demos and weight == 0) or (weight and not demos and not takeovers):
            raise UserError(
                "demos=PATH and algorithm.imitation, the weight of the loss on them, go together. Give both."
            )
        if not demos and self.needs.demonstrations:
            raise UserError(f"{class_name(self.algorithm)} learns from demonstrations. Give demos=PATH.")
        if demos and not self.needs.log_probs:
            self._demos = demos
        if not demos or self._demos:
            return None
        return self._stack.enter_context(demonstrations(demos, self.policy, self.microbatch_size, self.out))

    def microbatch_size(self) -> int | None:
        """Return how many rows the algorithm now puts in one pass."""
        return algorithm_traits(self.algorithm).microbatch_size

    def set_up(
        self,
        obs: Observation,
        *,
        privileged_size: int = 0,
        imitation_losses: Losses | None = None,
        lagging: bool = False,
        shard: bool = False,
        scene: dict[str, Any] | None = None,
    ) -> None:
        """Try the policy on `obs`, set up the algorithm, and restore all three parts if the run resumes."""
        scene = scene or {}
        trial = None
        if shard and not self.needs.log_probs:
            raise UserError("shard=true is for GRPO and PPO. Leave it out: every rank then holds the whole policy.")
        if self.needs.log_probs:
            policy_traits(self.policy).prepare_training()
        with torch.random.fork_rng([]):
            if self.needs.log_probs:
                trial = try_policy(self.policy, obs)
            if self.needs_features:
                self.feature_size = features_of(self.policy, obs).shape[1]
        if shard:
            sharding.shard(self.policy)
        run = RunInfo(
            seed=self.seed,
            state_size=obs.state.shape[1],
            privileged_size=privileged_size,
            feature_size=self.feature_size,
            trial=trial,
            lagging=lagging,
            imitation_losses=imitation_losses,
            demonstrations=partial(self._scored_demonstrations, self._demos, obs, scene) if self._demos else None,
            observation=obs,
            setting=scene | {"reward": self.reward.description},
            resumes=self.resumes,
            relabel=self.reward.relabel,
            microbatch_limit=microbatch_limit(self.out),
        )
        with torch.random.fork_rng([]):
            torch.manual_seed(self.seed)
            self.algorithm.setup(self.policy, run)
        self.policy = algorithm_traits(self.algorithm).actor or self.policy
        if self.resumes:
            self._restore()
        else:
            pack_states(self.algorithm, self.reward)  # a state that cannot be saved is refused before training
        self.resources.begin(self.policy, self.microbatch_size)

    def iterate(self, source: "Source") -> dict[str, float]:
        """Run one iteration of the algorithm, then let the reward learn, and return the metrics of both."""
        with self.resources.timing("updating"), limit_noted(self.out):
            metrics = checked_metrics(f"{class_name(self.algorithm)}.iterate", self.algorithm.iterate(source))
            source.after_update()
            if source.kept_for_reward:
                metrics |= self.reward.update(source.kept_for_reward)
        return metrics

    def save_latest(self) -> None:
        """Write all that resuming needs, in one atomic step."""
        self._withdraw_result()
        with self.resources.timing("saving"):
            tensors, layouts = pack_states(self.algorithm, self.reward)
            header = vars(self.state) | self.state.notes | layouts
            del header["notes"]
            checkpoint.write(self.policy, self.out / "latest", tensors, header)
        self.resources.write()

    def save_checkpoint(self) -> None:
        """Write the policy as the run's checkpoint."""
        self._withdraw_result()
        with self.resources.timing("saving"):
            checkpoint.save_policy(self.policy, self.out / "checkpoint")

    def load_checkpoint(self) -> None:
        """Give the policy the weights of the run's checkpoint."""
        _, tensors = checkpoint.read(self.out / "checkpoint" / checkpoint.FILE)
        checkpoint.restore(self.policy, tensors)

    def _withdraw_result(self) -> None:
        """A finished run that goes on is no longer finished."""
        if ranks.leads():
            (self.out / "result.json").unlink(missing_ok=True)

    def _scored_demonstrations(self, demos: Data, obs: Observation, scene: dict[str, Any]) -> Iterator[ScoredEpisode]:
        for episode in demonstrated_episodes(demos, self.policy, obs, scene):
            yield from self.reward.score({0: episode}, "Mend it, or leave out demos=.").values()

    def _restore(self) -> None:
        header, tensors = checkpoint.read(self._latest)
        if not header["trainer"]:
            raise UserError(f"{self._latest} holds a policy alone, so the run cannot go on. Start a new run from it.")
        checkpoint.restore(self.policy, tensors)
        notes = dict(header["trainer"])
        unpack_states(self.algorithm, self.reward, tensors.under(checkpoint.TRAINER), notes)
        self.state = RunState(
            notes.pop("metrics"), notes.pop("episodes"), notes.pop("best"), notes.pop("warning"), notes
        )
