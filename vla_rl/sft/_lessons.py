"""DAgger within `sft`: the policy plays, and a teacher says what it would have done at each step."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vla_rl import checkpoint
from vla_rl._adapters.actor import actor_traits, check_sample, fingerprint
from vla_rl._adapters.env import EnvAdapter, adapt_env
from vla_rl._output.journal import Journal
from vla_rl._settings.envs import MIN_IMAGE_SIZE
from vla_rl._settings.sft import SftSettings
from vla_rl._support import ranks
from vla_rl._support.errors import UserError
from vla_rl.data import Layout, Lesson
from vla_rl.protocols import Actor
from vla_rl.rollout import check_fit, collect
from vla_rl.types import LIBERO_ACTIONS, RESERVED_PLACEMENTS, Episode, EpisodeSpec, Observation, Sample

_ROUND_EPISODES = 32
_ROWS = 16
# The shares of the run between which rounds are played. Before, the policy knows too little to make telling mistakes.
# After, too few steps are left to learn from them.
_FIRST_ROUND = 0.08
_LAST_ROUND = 0.85
_PATIENCE = 32  # steps without progress, after which the teacher drives for as many
_LEAST_GAIN = 0.01  # of progress
_RECENT_EPISODES = 8  # of a task, by which it is drawn


@contextmanager
def open_lessons(policy: Actor, layout: Layout, settings: SftSettings, journal: Journal) -> Iterator["Lessons"]:
    """Yield the lessons of `settings.teacher`, in the scene of the data."""
    from vla_rl.sim.env import LiberoEnv  # cloning alone needs no simulator
    from vla_rl.sim.expert import ScriptedExpert

    if ranks.size() > 1:
        raise UserError("teacher= runs on one rank. On several, use `vla-rl train algorithm=distill`.")
    if not layout.scene or layout.action_spec != LIBERO_ACTIONS:
        raise UserError(
            "teacher= plays in the scene that `vla-rl demos` recorded in LIBERO, and these data name none. For another "
            "scene, clone them first, and then use `vla-rl train algorithm=distill`."
        )
    teacher = settings.teacher
    if isinstance(teacher, str | os.PathLike):
        is_scripted = str(teacher).lower() == "scripted"
        teacher = ScriptedExpert() if is_scripted else checkpoint.load_policy(teacher, settings.device)
    journal.check_same(teacher=fingerprint(teacher))
    cameras = list(dict.fromkeys([*policy.cameras, *teacher.cameras]))
    size = layout.image_size or actor_traits(teacher).image_size or MIN_IMAGE_SIZE
    with closing(adapt_env(LiberoEnv(_ROWS, cameras=cameras, image_size=size, **layout.scene))) as env:
        yield Lessons(env, policy, teacher, settings, journal)


class Lessons:
    """Plays rounds of episodes, spread over a run's steps. Tasks on which the policy fails are drawn more often."""

    def __init__(self, env: EnvAdapter, policy: Actor, teacher: Actor, settings: SftSettings, journal: Journal) -> None:
        check_fit(env, policy)
        check_fit(env, teacher)
        if teacher.cameras and actor_traits(teacher).framing != actor_traits(policy).framing:
            raise UserError("The teacher reads other frames than the policy does. Give one of the same framing.")
        journal.check_same(**env.conditions)
        self._env = env
        self._actor = _Taught(policy, teacher)
        self._settings = settings
        self._journal = journal
        rounds = -(-settings.teacher_episodes // _ROUND_EPISODES)
        self._due_at = (settings.steps * np.linspace(_FIRST_ROUND, _LAST_ROUND, rounds)).astype(int)
        self._round = 0
        self._outcomes: dict[int, list[bool]] = defaultdict(list)  # by task: whether it was solved with no help
        self.solved_alone: float | None = None  # the share of the last round

    def is_due(self, step: int) -> bool:
        """Return whether a round must be played once so many steps have been taken."""
        return self._round < len(self._due_at) and self._due_at[self._round] <= step

    def next_round(self) -> list[Lesson]:
        """Play the next round, or read it if the run had played it before a stop."""
        played = self._journal.remember(f"lessons-{self._round}", self._play)
        self._round += 1
        for episode in played:
            self._outcomes[episode["task"]].append(episode["solved_alone"])
        self.solved_alone = float(np.mean([episode["solved_alone"] for episode in played])) if played else 0.0
        return [Lesson(**episode["lesson"]) for episode in played]

    def _play(self) -> list[dict[str, Any]]:
        rng = np.random.default_rng([self._settings.seed, self._round, 0, 2])
        count = min(self._settings.teacher_episodes - self._round * _ROUND_EPISODES, _ROUND_EPISODES)
        recent = [self._outcomes[task][-_RECENT_EPISODES:] for task in range(len(self._env.tasks))]
        failure_rates = np.array([(outcomes.count(False) + 1) / (len(outcomes) + 1) for outcomes in recent])
        tasks = rng.choice(len(recent), count, p=failure_rates / failure_rates.sum())
        placements = rng.integers(RESERVED_PLACEMENTS, size=count).tolist()
        specs = [EpisodeSpec(task, seed, seed) for task, seed in zip(tasks.tolist(), placements, strict=True)]
        episodes = collect(self._env, self._actor, specs, greedy=True, keep_images=True)
        return [self._labelled(episode) for episode in episodes if len(episode.steps)]

    def _labelled(self, episode: Episode) -> dict[str, Any]:
        lesson = Lesson(
            images={camera: frames[:-1] for camera, frames in episode.images.items()},
            state=episode.state[:-1],
            actions=episode.trace["wanted"],
            instruction=episode.instruction,
            privileged=episode.privileged[:-1],
        )
        solved_alone = episode.success and not episode.trace["helped"].any()
        return {"task": episode.spec.task, "solved_alone": bool(solved_alone), "lesson": lesson._asdict()}


@dataclass
class _Playing:
    """One episode under way."""

    chunk: list[np.ndarray] = field(default_factory=list)  # what is left of the policy's
    best_progress: float = -np.inf
    gained_at: int = 0  # the step
    helped_until: int = 0


class _Taught:
    """The policy, a step at a time. The trace has what the teacher `wanted`, and whether it `helped`.

    A chunk's later labels are for the states that the policy reached, and not the teacher. The two agree once the
    policy has learned. A policy that is stuck would fill the data with one state, so the teacher then drives.
    """

    def __init__(self, policy: Actor, teacher: Actor) -> None:
        self.action_spec = policy.action_spec
        self.cameras = policy.cameras
        framing = actor_traits(policy).framing
        self.framing = framing.to_json() if framing else None
        self._policy = policy
        self._teacher = teacher
        self._playing: dict[int, _Playing] = {}  # by the episode's seed

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Return each row's next action."""
        wanted = _greedy_chunks(self._teacher, obs)[:, 0]
        self._playing = {seed: self._playing[seed] if step else _Playing() for seed, step in obs.keys.tolist()}
        playing = [self._playing[seed] for seed in obs.keys[:, 0].tolist()]
        if not all(episode.chunk for episode in playing):
            for episode, chunk in zip(playing, _greedy_chunks(self._policy, obs), strict=True):
                episode.chunk = episode.chunk or list(chunk)
        actions = np.array([episode.chunk.pop(0) for episode in playing])

        moments = zip(playing, obs.keys[:, 1].tolist(), obs.info["progress"], strict=True)
        helped = np.array([_needs_help(episode, step, progress) for episode, step, progress in moments])
        actions[helped] = wanted[helped]
        return Sample(actions[:, None], {"wanted": wanted, "helped": helped})


def _needs_help(episode: _Playing, step: int, progress: float) -> bool:
    if progress > episode.best_progress + _LEAST_GAIN or step < episode.helped_until:
        episode.best_progress = max(progress, episode.best_progress)
        episode.gained_at = step
    elif step - episode.gained_at >= _PATIENCE:
        episode.helped_until = step + _PATIENCE
    if step < episode.helped_until:
        episode.chunk = []  # it was planned for another path
    return step < episode.helped_until


def _greedy_chunks(actor: Actor, obs: Observation) -> np.ndarray:
    sample = actor.sample(obs, True)
    check_sample(actor, sample, len(obs.state))
    return sample.actions.reshape(len(obs.state), -1, actor.action_spec.size).astype(np.float32)
