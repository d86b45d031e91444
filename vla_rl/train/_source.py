"""Episodes from a simulator, on fresh placements."""

from typing import NamedTuple

import numpy as np

from vla_rl._adapters.env import EnvAdapter
from vla_rl._learning import Learner, Source
from vla_rl._support.errors import UserError
from vla_rl.curriculum import Curriculum
from vla_rl.evaluate import play_share
from vla_rl.types import RESERVED_PLACEMENTS, EpisodeSpec, ScoredEpisode


class _Start(NamedTuple):
    task: int
    placement: int
    choice: int  # its number in the curriculum


class SimulatorSource(Source):
    """Takes the tasks in turn, or as the curriculum draws them."""

    def __init__(self, learner: Learner, env: EnvAdapter, curriculum: Curriculum | None) -> None:
        super().__init__(learner)
        self._env = env
        self._curriculum = curriculum
        returns_to_starts = learner.needs.repeated_starts or (curriculum and curriculum.starts)
        if returns_to_starts and not env.repeats_starts:
            raise UserError(
                f"GRPO compares episodes from one start, and a curriculum returns to starts, but {env.task_names[0]} "
                f"cannot repeat one: {env.why_starts_differ}. Use algorithm=ppo, with no curriculum."
            )

    def draw(self, starts: int, repeats: int = 1) -> list[list[ScoredEpisode]]:
        """As `EpisodeSource.draw`."""
        chosen = self._starts(starts)
        specs = [
            EpisodeSpec(start.task, int(self.rng.integers(2**62)), start.placement)
            for start in chosen
            for _ in range(repeats)
        ]
        resources = self._learner.resources
        simulated_before = self._env.seconds
        with resources.timing("acting"):
            label = f"Iteration {self.iteration}"
            own = play_share(self._env, self._learner.policy, specs, label, repeats, keep_images=self.keep_images)
            resources.add("simulating", self._env.seconds - simulated_before)

        groups: list[list[ScoredEpisode]] = [[] for _ in chosen]
        for index, scored in self._score(own).items():
            groups[index // repeats].append(scored)
            if self._curriculum:
                self._curriculum.record(self._outcomes, chosen[index // repeats].choice, scored.episode.success)
        return groups

    @property
    def _outcomes(self) -> dict[str, list[int]]:
        """The curriculum's history, which is saved with the run."""
        return self._learner.state.notes.setdefault("outcomes", {})

    def _starts(self, count: int) -> list[_Start]:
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
