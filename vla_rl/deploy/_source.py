"""The arms' queue of episodes, as the learning loop's source."""

import queue
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from vla_rl._learning import Learner, Source
from vla_rl.deploy._takeovers import Takeovers
from vla_rl.real import ArmEpisode
from vla_rl.rollout import guided_episode
from vla_rl.types import Episode, ScoredEpisode


class NoMoreEpisodes(Exception):
    """The deployment has ended, and the iteration that is under way has nothing to learn from."""


class _Arrival(NamedTuple):
    episode: Episode  # decision by decision, as the policy saw it
    record: ArmEpisode  # step by step, as the arm lived it


class ArmSource(Source):
    """Gives an algorithm the newest episodes, once there are enough. Older ones are dropped.

    `add`, `finish` and `abandon` may be called from any thread. `on_update` is called after each iteration.
    """

    _remedy = "The arms are stopped. Mend it, and go on with resume=true."

    def __init__(self, learner: Learner, takeovers: Takeovers | None, on_update: Callable[[], None]) -> None:
        super().__init__(learner)
        self._takeovers = takeovers
        self._on_update = on_update
        self._arrivals: queue.SimpleQueue[_Arrival | None] = queue.SimpleQueue()  # None follows the last
        self._waiting: list[_Arrival] = []
        self._abandoned = False

    def add(self, episode: Episode, record: ArmEpisode) -> None:
        """Queue a finished episode. One that a fault stopped teaches nothing."""
        if not record.stopped:
            self._arrivals.put(_Arrival(episode, record))

    def finish(self) -> None:
        """Say that no more will come. Those in the queue are still drawn."""
        self._arrivals.put(None)

    def abandon(self) -> None:
        """Say that nothing more is to be learned."""
        self._abandoned = True
        self.finish()

    @property
    def dropped(self) -> int:
        """How many episodes learning has fallen too far behind to use."""
        return self._learner.state.notes.get("dropped", 0)

    def await_episode(self) -> None:
        """Return when an episode is waiting, or raise `NoMoreEpisodes`."""
        self._receive()
        if not self._waiting:
            raise NoMoreEpisodes

    def draw(self, starts: int, repeats: int = 1) -> list[list[ScoredEpisode]]:
        """As `EpisodeSource.draw`. The deployment's last draw may be short."""
        arrivals = self._newest(starts * repeats)
        if not arrivals and not self.episodes:
            raise NoMoreEpisodes
        if not self._learner.needs.log_probs:
            scored = self._score({index: _as_it_ran(arrival) for index, arrival in enumerate(arrivals)})
            return [[scored[index] for index in scored if index // repeats == start] for start in range(starts)]
        scored = self._score({index: arrival.episode for index, arrival in enumerate(arrivals)})
        if repeats == 1:
            parts = [part for index in scored for part in unaided_parts(scored[index], arrivals[index].record.helped)]
            return [[part] for part in parts] or [[] for _ in arrivals]
        groups: list[list[ScoredEpisode]] = [[] for _ in range(starts)]
        for index in scored:
            if not any(arrivals[index].record.helped):
                groups[index // repeats].append(scored[index])
        return groups

    def after_update(self) -> None:
        """Let the arms have the new weights."""
        self._on_update()

    def _newest(self, count: int) -> list[_Arrival]:
        with self._learner.resources.timing("waiting for the arms"):
            while not self.exhausted and (len(self._waiting) < count or not self._arrivals.empty()):
                self._receive()
        newest = self._waiting[-count:]
        self._learner.state.notes["dropped"] = self.dropped + len(self._waiting) - len(newest)
        self._waiting = []
        return newest

    def _receive(self) -> None:
        arrival = self._arrivals.get()
        if self._abandoned:
            raise NoMoreEpisodes
        if arrival is None:
            self.exhausted = True
            return
        self._waiting.append(arrival)
        if self._takeovers:
            self._takeovers.add(arrival.record.steps, arrival.episode.instruction)


def _as_it_ran(arrival: _Arrival) -> Episode:
    """Return the whole episode. If a person cut in, the policy's decisions no longer say what the arm did."""
    episode, record = arrival
    steps = record.steps
    if not any(step.human for step in steps):
        return episode

    def read_frames(moments: np.ndarray) -> dict[str, np.ndarray]:
        seen = [steps[moment].observation.frames for moment in moments]
        return {camera: np.array([frames[camera] for frames in seen]) for camera in seen[0]}

    return guided_episode(
        np.array([step.action for step in steps], np.float32),
        np.array([step.observation.state for step in steps]),
        read_frames,
        chosen=np.array([step.human for step in steps]),
        horizon=episode.actions.shape[1],
        instruction=episode.instruction,
        success=episode.success,
    )


def unaided_parts(scored: ScoredEpisode, helped: list[bool]) -> list[ScoredEpisode]:
    """Return the stretches in which the policy acted alone. One that a person ended counts as cut by a time limit."""
    episode, rewards = scored
    parts = []
    first = 0
    for was_helped, decisions in groupby(helped[: len(rewards)]):
        end = first + len(list(decisions))
        if not was_helped:
            success = episode.success and end == len(rewards)
            parts.append(ScoredEpisode(replace(episode.part(first, end), success=success), rewards[first:end]))
        first = end
    return parts
