"""The command: play episodes, and write those that are kept."""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._adapters.actor import actor_traits, fingerprint
from vla_rl._adapters.env import EnvAdapter, adapt_env
from vla_rl._output.journal import Journal, long_run
from vla_rl._output.report import Report
from vla_rl._output.tracking import Tracker
from vla_rl._settings.demos import DemosSettings
from vla_rl._support.console import progress, say
from vla_rl._support.errors import UserError
from vla_rl._support.memory import free_memory
from vla_rl.demos._actors import Disturbed, KeepingStates, Unrolled
from vla_rl.demos._dataset import Dataset
from vla_rl.demos._search import round_size
from vla_rl.evaluate import MakeEnv, add_video
from vla_rl.protocols import Actor
from vla_rl.rollout import SavedEpisodes, check_fit, collect
from vla_rl.sim.expert import MISTAKES, MistakenExpert, ScriptedExpert
from vla_rl.types import RESERVED_PLACEMENTS, Episode, EpisodeSpec

# A task is given up once it has had this many attempts for each success, beyond a first allowance.
_ATTEMPTS_PER_SUCCESS = 5
_FIRST_ATTEMPTS = 20
_REMEDY = "Lower disturbance, or leave the task out."
_MEMORY_SHARE = 0.5  # of what is free, for the frames of the episodes under way


def record_demos(
    expert: Actor,
    make_env: MakeEnv,
    out: str | os.PathLike,
    *,
    episodes: int = DemosSettings.episodes,
    mistakes: int = DemosSettings.mistakes,
    rollouts: bool = DemosSettings.rollouts,
    exploration: str = DemosSettings.exploration,
    disturbance: float = DemosSettings.disturbance,
    seed: int = DemosSettings.seed,
    resume: bool = DemosSettings.resume,
) -> dict[str, Any]:
    """Write `episodes` successes of each task, from fresh placements, to `out`/dataset, and return the result.

    `disturbance` is the share of the time during which the arm is pushed. A policy cloned from clean
    demonstrations has never seen a mistake, and so cannot correct one. `mistakes` more episodes of each task go
    wrong on purpose, and are kept with their outcome. With `rollouts`, the actor explores as `exploration` says,
    is not pushed, and every episode is kept. With `resume`, a run in `out` goes on.
    """
    settings = DemosSettings(
        episodes=episodes,
        mistakes=mistakes,
        rollouts=rollouts,
        exploration=exploration,
        disturbance=disturbance,
        seed=seed,
        resume=resume,
    )
    fixed = {name: value for name, value in vars(settings).items() if name != "resume"}
    with long_run(Path(out), "demos", resume, policy=fingerprint(expert), **fixed) as journal:
        return journal.result() or _record(expert, make_env, settings, journal)


def _record(expert: Actor, make_env: MakeEnv, settings: DemosSettings, journal: Journal) -> dict[str, Any]:
    film = Report("")
    with closing(adapt_env(make_env())) as env:
        if not env.cameras:
            raise UserError("Demonstrations need a camera. Set env.cameras=[agentview,wrist].")
        check_fit(env, expert)
        framing = actor_traits(expert).framing
        if settings.mistakes:
            check_fit(env, ScriptedExpert())
            if framing and not framing.only_stretches:
                raise UserError(
                    "Mistakes are filmed whole, and this policy's frames are not. Record them on their own."
                )
        journal.check_same(**env.conditions)
        recorder = _Recorder(env, expert, settings, journal)
        with progress("Recording", (settings.episodes + settings.mistakes) * len(env.tasks)) as advance:
            for task in range(len(env.tasks)):
                for _ in recorder.record(task):
                    advance()
        dataset = recorder.dataset
        dataset.close_files()
        if len(recorder.given_up) == len(recorder.tasks):
            journal.abandon()
            raise UserError(f"{next(iter(recorder.given_up.values()))} {_REMEDY}")
        label = "With pushes" if settings.disturbance and not settings.rollouts else "Undisturbed"
        add_video(film, env, recorder.last_spec, recorder.last_actions, label)

    dataset.publish()
    with closing(Tracker(journal.out)) as tracker:
        for attempt, metrics in enumerate(recorder.attempts):
            tracker.log(metrics, attempt)
    report = Report("Demonstrations")
    rows = [[name, counts["episodes"], counts["attempts"]] for name, counts in recorder.tasks.items()]
    report.table(["Task", "Kept", "Attempts"], rows)
    for reason in recorder.given_up.values():
        report.paragraph(f"{reason} It was given up.")
        say(f"Warning: a task was given up. {reason} {_REMEDY}")
    report.append("An episode", film)
    totals = {"episodes": dataset.writer.episodes, "failures": recorder.failures, "frames": dataset.writer.frames}
    in_words = ", ".join(f"{count} {name}" for name, count in totals.items() if count)
    say(f"Recorded {in_words}, in {dataset.published}")
    result = {**totals, "tasks": recorder.tasks, "scene": env.scene}
    if recorder.given_up:
        result["given_up"] = list(recorder.given_up)
    return journal.finish(result, lambda: report.write(journal.out))


class _Recorder:
    """Plays each task's episodes, writes those that are kept, and counts."""

    last_spec: EpisodeSpec
    last_actions: np.ndarray  # [steps, A]: with `last_spec`, the expert's last kept episode, for the film

    def __init__(self, env: EnvAdapter, expert: Actor, settings: DemosSettings, journal: Journal) -> None:
        self._env = env
        self._settings = settings
        self._expert = expert
        self._batch_size = _episodes_that_fit(env)
        self._saved = SavedEpisodes(journal, "episode")
        self.dataset = Dataset(env, actor_traits(expert).framing, journal)  # the frames that it saw
        self.tasks: dict[str, dict[str, int]] = {}  # the episodes kept and the attempts, for each
        self.given_up: dict[str, str] = {}  # the reason, for each such task
        self.attempts: list[dict[str, float]] = []  # the metrics of each
        self.failures = 0  # among the episodes that were written

    def record(self, task: int) -> Iterator[None]:
        """Record one task, and yield after each episode that is written."""
        yield from self._record_rollouts(task) if self._settings.rollouts else self._record_expert(task)
        if self._env.task_names[task] not in self.given_up:
            yield from self._record_mistakes(task)

    def _record_expert(self, task: int) -> Iterator[None]:
        name = self._env.task_names[task]
        actor = Disturbed(self._expert, self._settings.disturbance)
        kept = 0
        tried = 0
        while kept < self._settings.episodes:
            if tried >= _FIRST_ATTEMPTS + _ATTEMPTS_PER_SUCCESS * kept:
                self.given_up[name] = f"The expert solved {name} in {kept} of {tried} tries."
                return
            count = min(self._settings.episodes - kept, self._batch_size)
            placements = [self._placement(task, attempt) for attempt in range(tried, tried + count)]
            for episode in self._play(actor, task, placements, keeps_failures=False):
                tried += 1
                self._attempted(episode, keep=episode.success)
                if episode.success:
                    kept += 1
                    yield
            self.tasks[name] = {"episodes": kept, "attempts": tried}

    def _record_rollouts(self, task: int) -> Iterator[None]:
        episodes = self._settings.episodes
        searches = self._settings.exploration == "search"
        actor = Unrolled(self._expert, with_edits=self._settings.exploration != "samples")
        placements = [self._placement(task, attempt) for attempt in range(episodes)]  # each is its episode's seed too
        successes: list[int] = []
        for of_round in _in_parts(placements, round_size(episodes) if searches else episodes):
            actor.search.follow(of_round, successes)
            for batch in _in_parts(of_round, self._batch_size):
                for episode in self._play(actor, task, batch, keeps_failures=True):
                    self._attempted(episode, keep=True)
                    if episode.success:
                        successes.append(episode.spec.seed)
                    yield
        self.tasks[self._env.task_names[task]] = {"episodes": episodes, "attempts": episodes}

    def _record_mistakes(self, task: int) -> Iterator[None]:
        """The placements are dealt out among the kinds of mistake in turn."""
        rng = np.random.default_rng([self._settings.seed, task, 0, 1])
        placements = rng.integers(RESERVED_PLACEMENTS, size=self._settings.mistakes).tolist()
        for index, mistake in enumerate(MISTAKES):
            for batch in _in_parts(placements[index :: len(MISTAKES)], self._batch_size):
                actor = Disturbed(MistakenExpert(mistake), self._settings.disturbance)
                for episode in self._play(actor, task, batch, keeps_failures=True):
                    self._write(episode)
                    yield

    def _placement(self, task: int, attempt: int) -> int:
        return int(np.random.default_rng([self._settings.seed, task, attempt]).integers(RESERVED_PLACEMENTS))

    def _play(self, actor: Actor, task: int, placements: list[int], keeps_failures: bool) -> list[Episode]:
        """Those that were played before a stop come from the journal, without their frames."""

        def save(episode: Episode) -> None:
            if episode.success or keeps_failures:
                self.dataset.keep_frames(self._saved.key(episode.spec), episode)
            self._saved.save(replace(episode, images={}))

        if self._env.is_libero:
            actor = KeepingStates(actor, self._env)
        specs = [EpisodeSpec(task, seed=placement, placement=placement) for placement in placements]
        return collect(self._env, actor, specs, keep_images=True, on_episode=save, played=self._saved.load(specs))

    def _attempted(self, episode: Episode, keep: bool) -> None:
        self.attempts.append({"success": int(episode.success), "steps": int(episode.steps.sum())})
        if keep:
            self._write(episode)
            self.last_spec = episode.spec
            self.last_actions = episode.executed

    def _write(self, episode: Episode) -> None:
        self.dataset.add(self._saved.key(episode.spec), episode)
        if not episode.success:
            self.failures += 1


def _in_parts(placements: list[int], size: int) -> list[list[int]]:
    return [placements[first : first + size] for first in range(0, len(placements), size)]


def _episodes_that_fit(env: EnvAdapter) -> int:
    """Return how many episodes to play at a time, each of which keeps its frames until it is written."""
    steps = max((limit for limit in env.step_limits if limit), default=0)
    frame_bytes = sum(3 * (env.frame_size(camera) or 0) ** 2 for camera in env.cameras)
    episode_bytes = (steps + 1) * frame_bytes
    if episode_bytes == 0:  # the environment does not declare its frames
        return env.num_envs
    budget = _MEMORY_SHARE * free_memory()
    spare = 2  # one for the copy that is made as an episode ends, and one for the last that was written
    fitting = int(budget // episode_bytes) - spare
    if fitting < 1:
        raise UserError(
            f"Recording an episode of {steps} steps needs {(1 + spare) * episode_bytes / 1e9:.1f} GB of memory, and "
            f"{budget / 1e9:.1f} GB can be spared. Lower env.image_size or env.max_steps, or use fewer cameras."
        )
    if fitting < env.num_envs:
        say(f"Playing {fitting} episodes at a time, since the frames of {env.num_envs} would not fit in memory.")
    return min(fitting, env.num_envs)
