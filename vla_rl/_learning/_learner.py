"""A run's policy, algorithm and reward: how they are checked, set up, saved and resumed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from vla_rl import checkpoint
from vla_rl._adapters.algorithm import algorithm_traits
from vla_rl._adapters.members import checked_metrics, class_name
from vla_rl._adapters.policy import features_of, policy_traits, try_policy
from vla_rl._adapters.reward import RewardAdapter
from vla_rl._distributed import sharding
from vla_rl._imitation import demonstrations
from vla_rl._learning._state import pack_states, unpack_states
from vla_rl._nn.resources import Resources
from vla_rl._settings.data import Data
from vla_rl._support import ranks
from vla_rl._support.errors import UserError
from vla_rl._support.files import exclusive
from vla_rl.protocols import Algorithm, Policy, Reward
from vla_rl.types import Needs, Observation, RunInfo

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
        self.policy = policy
        self.algorithm = algorithm
        self.reward = RewardAdapter(reward)
        self.out = out
        self.seed = seed
        self.feature_size = 0
        self.state = RunState()
        self.resources = Resources(out)
        self._traits = policy_traits(policy)
        self._stack = ExitStack()
        self._latest = out / "latest" / checkpoint.FILE
        self.resumes = resume and self._latest.exists()

        algorithm_traits(algorithm)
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
        return self.needs.features and self._traits.features is not None

    def demonstrations(self, demos: Data | None, takeovers: bool = False) -> Losses | None:
        """Read `demos`, and return the imitation loss on them. With `takeovers`, an operator may supply others."""
        weight = algorithm_traits(self.algorithm).imitation
        if (demos and weight == 0) or (weight and not demos and not takeovers):
            raise UserError(
                "demos=PATH and algorithm.imitation, the weight of the loss on them, go together. Give both."
            )
        if not demos and self.needs.demonstrations:
            raise UserError(f"{class_name(self.algorithm)} learns from demonstrations. Give demos=PATH.")
        if not demos:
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
    ) -> None:
        """Try the policy on `obs`, set up the algorithm, and restore all three parts if the run resumes."""
        self._traits.prepare_training()
        with torch.random.fork_rng([]):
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
        )
        with torch.random.fork_rng([]):
            torch.manual_seed(self.seed)
            self.algorithm.setup(self.policy, run)
        if self.resumes:
            self._restore()
        else:
            pack_states(self.algorithm, self.reward)  # a state that cannot be saved is refused before training
        self.resources.begin(self.policy, self.microbatch_size)

    def iterate(self, source: "Source") -> dict[str, float]:
        """Run one iteration of the algorithm, then let the reward learn, and return the metrics of both."""
        with self.resources.timing("updating"):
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
