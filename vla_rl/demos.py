"""Record an expert, with pushes and its corrections, as a LeRobot data set."""

import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.report import Report
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._output.tracking import Tracker
from vla_rl._support.console import progress, say
from vla_rl._support.errors import UserError, check_count, check_flag, check_number
from vla_rl._support.files import atomic
from vla_rl.data import LeRobotWriter
from vla_rl.evaluate import MakeEnv, add_video
from vla_rl.protocols import Actor
from vla_rl.rollout import check_fit, collect
from vla_rl.sim._mistakes import MISTAKES, MistakenExpert
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.types import LIBERO_ACTIONS, RESERVED_PLACEMENTS, Episode, EpisodeSpec, Observation, Sample

__all__ = ["record_demos"]

_PUSH_STEPS = 4
_PUSH_DEVIATION = np.array([0.6, 0.6, 0.4, 0.1, 0.1, 0.1, 0.0])  # in action units; about 3 cm over one push
_TRIES = 5  # attempts allowed for each demonstration, on average


def record_demos(
    expert: Actor,
    make_env: MakeEnv,
    out: str | os.PathLike,
    *,
    episodes: int = 50,
    mistakes: int = 0,
    rollouts: bool = False,
    disturbance: float = 0.2,
    seed: int = 0,
) -> dict[str, Any]:
    """Write `episodes` successes of each task, from fresh placements, to `out`/dataset.

    `disturbance` is the share of the time during which the arm is pushed. A policy cloned from clean
    demonstrations has never seen a mistake, and so cannot correct one. `mistakes` more episodes of each task go
    wrong on purpose, and are kept with their outcome. With `rollouts`, the actor samples its own chunks, is not
    pushed, and every episode is kept.
    """
    out = Path(out)
    check_unused(out, CONFIG)
    check_count("episodes", episodes, 1, 100_000)
    check_count("mistakes", mistakes, 0, 100_000)
    check_count("seed", seed, 0)
    check_number("disturbance", disturbance, 0, 0.8)
    check_flag("rollouts", rollouts)
    actor = _Unrolled(expert) if rollouts else _Disturbed(expert, disturbance)
    tasks: dict[str, dict[str, int]] = {}
    rows: list[dict[str, float]] = []
    failures, film = 0, Report("")
    with closing(make_env()) as env, atomic(out / "dataset") as scratch:
        if not env.cameras:
            raise UserError("Demonstrations need a camera. Set env.cameras=[agentview,wrist].")
        check_fit(env, expert)
        if mistakes:
            check_fit(env, ScriptedExpert())
        writer = LeRobotWriter(scratch, env.action_spec, env.scene)
        with progress("Recording", (episodes + mistakes) * len(env.tasks)) as advance:
            for index, task in enumerate(env.tasks):
                for attempt, episode in enumerate(_attempts(env, actor, index, episodes, seed, rollouts), 1):
                    tasks[task.name] = {"episodes": episodes, "attempts": attempt}
                    rows.append({"success": int(episode.success), "steps": int(episode.steps.sum())})
                    if episode.success or rollouts:
                        _write(writer, shown := episode)
                        failures += not episode.success
                        advance()
                for episode in _mistaken(env, index, mistakes, disturbance, seed):
                    _write(writer, episode)
                    failures += not episode.success
                    advance()
        writer.close()
        add_video(
            film, env, shown.spec, shown.executed, "With pushes" if disturbance and not rollouts else "Undisturbed"
        )
    with closing(Tracker(out)) as tracker:
        for attempt, row in enumerate(rows):
            tracker.log(row, attempt)
    report = Report("Demonstrations")
    report.table(["Task", "Kept", "Attempts"], [[name, *counts.values()] for name, counts in tasks.items()])
    report.append("An episode", film)
    report.write(out)
    counts = {"episodes": (episodes + mistakes) * len(tasks), "failures": failures, "frames": writer.frames}
    say(f"Recorded {', '.join(f'{count} {name}' for name, count in counts.items() if count)}, in {out / 'dataset'}")
    return write_result(out, "demos", counts | {"tasks": tasks, "scene": env.scene})


def _attempts(env: LiberoEnv, actor: Actor, task: int, wanted: int, seed: int, keep_all: bool) -> Iterator[Episode]:
    """Episodes from fresh placements, a batch at a time, until `wanted` of them can be kept."""
    kept = tried = 0
    while kept < wanted:
        if tried >= _TRIES * (kept + 4):
            cause = f"The expert solved {env.tasks[task].name} in {kept} of {tried} tries."
            raise UserError(f"{cause} Lower disturbance, or leave the task out.")
        ids = [
            int(np.random.default_rng([seed, task, tried + row]).integers(RESERVED_PLACEMENTS))
            for row in range(min(wanted - kept, env.num_envs))
        ]
        batch = collect(
            env, actor, [EpisodeSpec(task, seed=number, placement=number) for number in ids], keep_images=True
        )
        kept, tried = kept + sum(episode.success or keep_all for episode in batch), tried + len(batch)
        yield from batch


def _mistaken(env: LiberoEnv, task: int, count: int, disturbance: float, seed: int) -> Iterator[Episode]:
    """The kinds take turns."""
    ids = np.random.default_rng([seed, task, 0, 1]).integers(RESERVED_PLACEMENTS, size=count).tolist()
    for turn, mistake in enumerate(MISTAKES):
        specs = [EpisodeSpec(task, seed=number, placement=number) for number in ids[turn :: len(MISTAKES)]]
        for first in range(0, len(specs), env.num_envs):
            actor = _Disturbed(MistakenExpert(mistake), disturbance)
            yield from collect(env, actor, specs[first : first + env.num_envs], keep_images=True)


def _write(writer: LeRobotWriter, episode: Episode) -> None:
    last = np.arange(len(episode.steps)) == len(episode.steps) - 1
    columns = {
        "observation.state": episode.state[:-1],
        "action": episode.trace["wanted"],
        "executed_action": episode.executed,
        "disturbed": episode.trace["disturbed"],
        "next.done": last,
        "next.reward": (last & episode.success).astype(np.float32),
        "progress": episode.progress[:-1].astype(np.float32),
    }
    writer.add(episode.instruction, columns, {camera: frames[:-1] for camera, frames in sorted(episode.images.items())})


class _Disturbed:
    """An expert, one step at a time, whose arm is now and then pushed the same way for a few steps."""

    def __init__(self, expert: Actor, share: float) -> None:
        self._expert, self._share = expert, share
        self.action_spec, self.cameras = expert.action_spec, expert.cameras

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        sample = self._expert.sample(obs, True)
        wanted = sample.actions[:, 0].astype(np.float32)
        rngs = [np.random.default_rng([seed, step // _PUSH_STEPS]) for seed, step in obs.keys.tolist()]
        pushed = np.array([rng.random() < self._share for rng in rngs])
        deviation = _PUSH_DEVIATION if self.action_spec == LIBERO_ACTIONS else np.full(wanted.shape[1], 0.3)
        pushes = np.array([rng.normal(0, deviation) for rng in rngs], np.float32)
        actions = (wanted + pushed[:, None] * pushes).clip(-1, 1)[:, None]
        return Sample(actions, {"wanted": wanted, "disturbed": pushed}, done=sample.done)


class _Unrolled:
    """An actor's sampled chunks, handed out a step at a time, so that every step has its frame."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self.action_spec, self.cameras = actor.action_spec, actor.cameras
        self._left: dict[int, np.ndarray] = {}  # of each running episode's chunk, by its seed

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        left = [self._left[seed] if step else np.empty(0) for seed, step in obs.keys.tolist()]
        if not all(map(len, left)):
            left = [
                rest if len(rest) else new
                for rest, new in zip(left, self._actor.sample(obs, False).actions, strict=True)
            ]
        self._left = {seed: rest[1:] for seed, rest in zip(obs.keys[:, 0].tolist(), left, strict=True)}
        actions = np.array([rest[0] for rest in left], np.float32).clip(-1, 1)
        return Sample(actions[:, None], {"wanted": actions, "disturbed": np.zeros(len(actions), bool)})
