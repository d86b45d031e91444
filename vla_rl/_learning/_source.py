"""What the simulator's episodes and the arms' have in common: how they are scored and counted."""

import abc
from dataclasses import replace

import numpy as np

from vla_rl._adapters.policy import features_of
from vla_rl._distributed import sharding
from vla_rl._distributed.collective import gather_by_index
from vla_rl._learning._learner import Learner
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl._support.stats import tally
from vla_rl.evaluate import gather_episodes
from vla_rl.types import Episode, Observation, ScoredEpisode

_FEATURE_BATCH = 64


class Source(abc.ABC):
    """An `EpisodeSource`. A subclass plays episodes in `draw`, and passes them through `_score`."""

    iteration: int
    rng: np.random.Generator
    exhausted = False  # no more episodes will come
    _remedy = "Mend it, and go on with resume=true."

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self.begin(0, np.random.default_rng(learner.seed))

    @property
    def keep_images(self) -> bool:
        """Whether episodes must be played with their frames."""
        learner = self._learner
        return learner.reward.needs_images or learner.needs.images or learner.needs_features

    @property
    def episodes(self) -> int:
        """How many were played in this iteration, by all ranks."""
        return len(self._played)

    @property
    def steps(self) -> int:
        """How many steps of the environment those episodes took."""
        return sum(int(episode.steps.sum()) for episode in self._played)

    def begin(self, iteration: int, rng: np.random.Generator) -> None:
        """Start an iteration."""
        self.iteration = iteration
        self.rng = rng
        self.kept_for_reward: list[Episode] = []  # this rank's, if the reward learns
        self._played: list[Episode] = []  # as the environment saw them, without traces or frames
        self._returns: list[float] = []

    @abc.abstractmethod
    def draw(self, starts: int, repeats: int = 1) -> list[list[ScoredEpisode]]:
        """As `EpisodeSource.draw`."""

    def after_update(self) -> None:  # noqa: B027
        """Called once the algorithm's iteration has changed the policy."""

    def metrics(self) -> dict[str, float]:
        """Return how this iteration's episodes went. Restarted ones, which begin part way, count only if all are."""
        played = self._played
        if not played:
            return {}
        whole = [episode for episode in played if episode.spec.snapshot is None] or played
        score = tally([episode.success for episode in whole])
        metrics = {
            "sampled_success": score["rate"],
            "sampled_success_low": score["interval"][0],
            "sampled_success_high": score["interval"][1],
            "sampled_progress": float(np.mean([episode.progress.max() for episode in whole])),
            "cost": float(np.mean([episode.costs.sum() for episode in played])),
            "diverged": sum(episode.diverged for episode in played),
        }
        if self._returns:
            metrics["return"] = float(np.mean(self._returns))
            metrics["unscored"] = len(played) - len(self._returns)
        return metrics

    def _score(self, own: dict[int, Episode]) -> dict[int, ScoredEpisode]:
        """Reward this rank's episodes, and return all ranks' that could be scored, in the order of their keys."""
        learner = self._learner
        with learner.resources.timing("rewarding"):
            scored = learner.reward.score(own, self._remedy)
        judged = {index: episode for index, (episode, _) in scored.items()}
        if learner.reward.learns:
            self.kept_for_reward += judged.values()
        if learner.needs_features:
            with learner.resources.timing("acting"), sharding.whole(learner.policy):
                judged = {index: self._with_features(episode) for index, episode in judged.items()}
        if not learner.needs.images:
            unaided = {index: episode for index, episode in judged.items() if episode.helped is None}
            judged |= {index: replace(episode, images={}) for index, episode in unaided.items()}

        played = gather_episodes({index: replace(episode, trace={}, images={}) for index, episode in own.items()})
        judged = gather_episodes(judged)
        rewards = gather_by_index({index: earned for index, (_, earned) in scored.items()})
        self._check(list(played.values()), len(judged))
        self._played += played.values()
        self._returns += [float(rewards[index].sum()) for index in judged]
        return {index: ScoredEpisode(episode, rewards[index]) for index, episode in judged.items()}

    def _with_features(self, episode: Episode) -> Episode:
        """The trace may hold the features of every decision already. The last moment's are always computed."""
        known = episode.trace.get("features")
        parts = [] if known is None or known.shape[1:] != (self._learner.feature_size,) else [known]
        for first in range(sum(map(len, parts)), len(episode.state), _FEATURE_BATCH):
            moments = slice(first, first + _FEATURE_BATCH)
            state = episode.state[moments]
            images = {camera: frames[moments] for camera, frames in episode.images.items()}
            keys = np.zeros((len(state), 2), np.int64)
            info = {"privileged": episode.privileged[moments]}
            obs = Observation(images, state, [episode.instruction] * len(state), keys, info)
            parts.append(features_of(self._learner.policy, obs))
        return replace(episode, features=np.concatenate(parts))

    def _check(self, played: list[Episode], scored: int) -> None:
        diverged = sum(episode.diverged for episode in played)
        if diverged:
            say(f"Warning: the simulation diverged in {diverged} episodes. They count as failures.")
        begun = sum(len(episode.steps) > 0 for episode in played)
        unscored = begun - scored
        cause = f"reward's model could not score {unscored} of {begun} episodes"
        if unscored > scored:
            raise UserError(f"The {cause}. `vla-rl progress audit` shows why. {self._remedy}")
        if unscored:
            say(f"Warning: the {cause}. They are left out.")
