"""The learning loop, in a thread beside arms that never wait for it. Each arm acts with a copy of the policy."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from vla_rl._adapters.algorithm import algorithm_traits
from vla_rl._adapters.members import class_name
from vla_rl._imitation import Losses
from vla_rl._learning import Learner, audit_reward, learn
from vla_rl._settings.data import Data
from vla_rl._support.cancellation import cancel_on
from vla_rl._support.errors import UserError
from vla_rl.deploy._log import RecordedEpisode
from vla_rl.deploy._source import ArmSource, NoMoreEpisodes
from vla_rl.deploy._takeovers import Takeovers
from vla_rl.protocols import Algorithm, Reward
from vla_rl.real import ArmEpisode
from vla_rl.rewards import SuccessReward
from vla_rl.types import Episode, Observation, Sample


class _Update(NamedTuple):
    """What an algorithm changes in its policy."""

    weights: list[torch.Tensor]
    temperature: float | None


class BackgroundLearning:
    """Call `prepare`, then `start`. Then `add` episodes from any thread, and `finish` or `close`."""

    def __init__(
        self, policy: Any, algorithm: Algorithm, reward: Reward | None, out: Path, *, seed: int, resume: bool
    ) -> None:
        traits = algorithm_traits(algorithm)
        if traits.cost_limit is not None:
            raise UserError(
                "An arm reports no safety cost. Leave out algorithm.cost_limit; the profile has its limits."
            )
        reward = SuccessReward() if reward is None else reward
        self._learner = Learner(policy, algorithm, reward, out, seed=seed, resume=resume)
        self._imitates = bool(traits.imitation) or traits.needs.demonstrations
        self._takeovers = Takeovers(policy, self._learner.microbatch_size) if self._imitates else None
        self._source = ArmSource(self._learner, self._takeovers, on_update=self._publish_weights)
        self._demonstrations: Losses | None = None
        self._stack = ExitStack()
        self._thread: threading.Thread | None = None
        self._closing = threading.Event()
        self._error: BaseException | None = None

    def prepare(self, demos: Data | None, audit: str) -> None:
        """Do what needs no arm: hold the run's folder, read the demonstrations, and audit the reward."""
        audit_reward(self._learner, audit, make_env=None)
        self._stack.enter_context(self._learner)
        self._demonstrations = self._learner.demonstrations(demos, takeovers=True)

    def start(
        self,
        obs: Observation,
        earlier: Iterable[RecordedEpisode],
        trackers: Sequence[str],
        on_error: Callable[[BaseException], None],
    ) -> None:
        """Try the policy on `obs`, restore a resumed run with the takeovers of its `earlier` episodes, and begin."""
        losses = self._imitation_losses if self._imitates else self._demonstrations
        self._learner.set_up(obs, imitation_losses=losses, lagging=True, scene={"tasks": [obs.instruction[0]]})
        if self._takeovers:
            self._takeovers.restore(earlier, obs.instruction[0])
        self._template = _copy_to_act(self._learner.policy)  # the policy itself may be mid-update when an arm asks
        self._publish_weights()
        self._thread = threading.Thread(target=self._run, args=(trackers, on_error), daemon=True)
        self._thread.start()

    @property
    def keep_images(self) -> bool:
        """Whether episodes must be played with their frames."""
        return self._source.keep_images

    def new_actor(self) -> "_NewestPolicy":
        """Return an actor for one arm. It takes the newest weights at the start of each episode."""
        return _NewestPolicy(_copy_to_act(self._template), lambda: self._newest)

    def add(self, episode: Episode, record: ArmEpisode) -> None:
        """Queue a finished episode."""
        self._source.add(episode, record)

    def finish(self) -> None:
        """Learn from what is left, and raise any error of learning."""
        self._source.finish()
        self._join()
        if self._error:
            raise self._error

    def close(self) -> None:
        """Let an update that is under way be saved, and learn nothing more."""
        self._closing.set()
        self._source.abandon()
        self._join()
        self._stack.close()

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A row for each update."""
        return self._learner.state.metrics

    @property
    def result(self) -> dict[str, Any]:
        """What the run's result says of learning."""
        state = self._learner.state
        unscored = sum(row.get("unscored", 0) for row in state.metrics)
        return {
            "updates": len(state.metrics),
            "learned_from": state.episodes - unscored,
            "dropped": self._source.dropped,
            "unscored": unscored,
            "warning": state.warning,
        }

    def _run(self, trackers: Sequence[str], on_error: Callable[[BaseException], None]) -> None:
        cancel_on(self._closing)  # so that a reward's model gives up its retries
        try:
            with suppress(NoMoreEpisodes):
                self._source.await_episode()  # a run that ends before its first episode leaves nothing behind
                learn(self._learner, self._source, trackers=trackers)
        except BaseException as error:
            self._error = error
            on_error(error)

    def _join(self) -> None:
        if self._thread:
            self._thread.join()

    def _publish_weights(self) -> None:
        policy = self._learner.policy
        weights = [parameter.detach().clone() for parameter in policy.rl_parameters()]
        self._newest = _Update(weights, getattr(policy, "temperature", None))

    def _imitation_losses(self, rng: np.random.Generator) -> Iterator[torch.Tensor]:
        """Demonstrations and takeovers weigh the same, however many there are of each."""
        assert self._takeovers
        kinds = [losses for losses in (self._demonstrations, self._takeovers.losses) if losses]
        for losses in kinds:
            for loss in losses(rng):
                yield loss / len(kinds)


class _NewestPolicy:
    """One arm's copy of the policy."""

    def __init__(self, policy: Any, newest: Callable[[], _Update]) -> None:
        self.action_spec = policy.action_spec
        self.cameras = policy.cameras
        self._policy = policy
        self._newest = newest

    @torch.no_grad()
    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Return the policy's sample. Weights are taken at an episode's first step, which is as late as can be."""
        _seed, step = obs.keys[0]
        if step == 0:
            weights, temperature = self._newest()
            for own, newest in zip(self._policy.rl_parameters(), weights, strict=True):
                own.copy_(newest)
            if temperature is not None:
                self._policy.temperature = temperature
        return self._policy.sample(obs, greedy)


def _copy_to_act(policy: Any) -> Any:
    """Frozen weights are shared, so an arm costs only the memory of those that learn."""
    trained = {id(parameter) for parameter in policy.rl_parameters()}
    shared = {id(parameter): parameter for parameter in policy.parameters() if id(parameter) not in trained}
    try:
        return copy.deepcopy(policy, shared)
    except (TypeError, RuntimeError) as error:
        raise UserError(
            f"Each arm acts with a copy of the policy, but copy.deepcopy fails on {class_name(policy)}: {error}. "
            "Keep no lock, open file or tensor with a gradient's history in it."
        ) from None
