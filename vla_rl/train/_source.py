"""Episodes from a simulator, on fresh placements."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vla_rl._adapters.actor import actor_traits
from vla_rl._adapters.env import EnvAdapter
from vla_rl._learning import Learner, Source
from vla_rl._support.errors import UserError
from vla_rl.curriculum import Curriculum
from vla_rl.evaluate import play_share
from vla_rl.rollout import first_observation
from vla_rl.train._restarts import Point, add_points, draw_points
from vla_rl.types import RESERVED_PLACEMENTS, Episode, EpisodeSpec, ScoredEpisode


class _Start(NamedTuple):
    task: int
    placement: int
    choice: int | None = None  # its number in the curriculum
    point: Point | None = None  # if it restarts an earlier episode


class SimulatorSource(Source):
    """Takes the tasks in turn, or as the curriculum draws them. A share of the starts, `restarts`, are snapshots."""

    def __init__(
        self,
        learner: Learner,
        env: EnvAdapter,
        curriculum: Curriculum | None,
        restarts: float = 0.0,
        max_episodes: int | None = None,
    ) -> None:
        super().__init__(learner)
        self._env = env
        self._curriculum = curriculum
        self._restarts = restarts
        self._max_episodes = max_episodes
        returns_to_starts = learner.needs.repeated_starts or (curriculum and curriculum.starts)
        if returns_to_starts and not env.repeats_starts:
            raise UserError(
                f"GRPO compares episodes from one start, and a curriculum returns to starts, but {env.task_names[0]} "
                f"cannot repeat one: {env.why_starts_differ}. Use algorithm=ppo, with no curriculum."
            )
        if restarts and not env.restores_states:
            raise UserError("restarts needs snapshots, which only LIBERO on env.engine=cpu has. Leave it out.")

    def draw(self, starts: int, repeats: int = 1) -> list[list[ScoredEpisode]]:
        """As `EpisodeSource.draw`. The last draw within `max_episodes` may have fewer groups."""
        chosen = self._starts(self._within_budget(starts, repeats))
        specs = [
            EpisodeSpec(
                start.task,
                int(self.rng.integers(2**62)),
                start.placement,
                snapshot=start.point["snapshot"] if start.point else None,
            )
            for start in chosen
            for _ in range(repeats)
        ]
        groups: list[list[ScoredEpisode]] = [[] for _ in chosen]
        for index, scored in self._score(self._play(specs, repeats)).items():
            groups[index // repeats].append(scored)
            self._record(chosen[index // repeats], scored)
        return groups

    def _within_budget(self, starts: int, repeats: int) -> int:
        if self._max_episodes is None:
            return starts
        if repeats > self._max_episodes:
            raise UserError(f"max_episodes={self._max_episodes} is less than one group of {repeats}. Raise it.")
        groups_left = max(self._max_episodes - self._learner.state.episodes - self.episodes, 0) // repeats
        self.exhausted = groups_left <= starts
        return min(starts, groups_left)

    def _play(self, specs: list[EpisodeSpec], repeats: int) -> dict[int, Episode]:
        resources = self._learner.resources
        simulated_before = self._env.seconds
        with resources.timing("acting"):
            own = play_share(
                self._env,
                self._learner.policy,
                specs,
                f"Iteration {self.iteration}",
                repeats,
                keep_images=self.keep_images,
                keep_snapshots=self._restarts > 0,
            )
            if self._learner.reward.needs_images:
                own = self._with_first_images(own)
            resources.add("simulating", self._env.seconds - simulated_before)
        return own

    def _with_first_images(self, episodes: dict[int, Episode]) -> dict[int, Episode]:
        """A progress model measures from a task's beginning, which a restarted episode never saw."""
        images: dict[EpisodeSpec, dict[str, np.ndarray]] = {}
        framing = actor_traits(self._learner.policy).framing
        completed = dict(episodes)
        for index, episode in episodes.items():
            if episode.spec.snapshot is None:
                continue
            beginning = EpisodeSpec(episode.spec.task, 0, episode.spec.placement)
            if beginning not in images:
                images[beginning] = first_observation(self._env, beginning, framing)(1).images
            completed[index] = replace(episode, first_images=images[beginning])
        return completed

    def _record(self, start: _Start, scored: ScoredEpisode) -> None:
        if start.point:
            start.point["tries"] += 1
            start.point["wins"] += scored.episode.success
        elif self._curriculum:
            assert start.choice is not None
            self._curriculum.record(self._outcomes, start.choice, scored.episode.success)
        if self._restarts:
            add_points(self._points, scored, self._env.step_limits[start.task] or 0, self.rng)

    @property
    def _outcomes(self) -> dict[str, list[int]]:
        """The curriculum's history, which is saved with the run."""
        return self._learner.state.notes.setdefault("outcomes", {})

    @property
    def _points(self) -> list[Point]:
        """The moments to restart from, which are saved with the run."""
        return self._learner.state.notes.setdefault("restart_points", [])

    def _starts(self, count: int) -> list[_Start]:
        if not (self._restarts and self._points):
            return self._fresh_starts(count)
        restarted = int(self._restarts * count + self.rng.random())  # rounded at random, so the share holds on average
        points = draw_points(self._points, restarted, self.rng)
        restarts = [_Start(point["task"], point["placement"], point=point) for point in points]
        return self._fresh_starts(count - restarted) + restarts

    def _fresh_starts(self, count: int) -> list[_Start]:
        tasks = len(self._env.tasks)
        if self._curriculum:
            choices = self._curriculum.draw(self._outcomes, tasks, count, self.rng)
        else:
            choices = np.resize(self.rng.permutation(tasks), count).tolist()
        if self._curriculum and self._curriculum.starts:
            return [self._fixed_start(choice, self._curriculum.starts) for choice in choices]
        return [_Start(task, int(self.rng.integers(RESERVED_PLACEMENTS)), task) for task in choices]

    def _fixed_start(self, choice: int, starts_per_task: int) -> _Start:
        rng = np.random.default_rng([self._learner.seed, 0, choice])
        return _Start(choice // starts_per_task, int(rng.integers(RESERVED_PLACEMENTS)), choice)
