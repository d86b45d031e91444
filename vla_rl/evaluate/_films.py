"""Films of episodes, for reports."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from vla_rl._adapters.env import EnvAdapter, adapt_env
from vla_rl._output.report import Report
from vla_rl._support.console import progress
from vla_rl._support.ranks import leads
from vla_rl.protocols import Env
from vla_rl.rollout import Replay, collect
from vla_rl.sim.env import LiberoEnv
from vla_rl.types import Episode, EpisodeSpec

_MAX_FAILURES = 40  # films in one report
_FAILURE_STRIDE = 4  # a failure lasts until the step limit, so only one step in so many is drawn


def add_video(report: Report, env: Env | EnvAdapter, spec: EpisodeSpec, actions: np.ndarray, label: str) -> None:
    """Replay an episode's actions [steps, A], and add the film of every step to `report`."""
    episode = _filmed(adapt_env(env), spec, actions, stride=1)
    if episode:
        report.video(side_by_side(episode), round(env.action_spec.rate_hz), f"{label}: {episode.instruction}")


def add_failures(report: Report, env: EnvAdapter, episodes: Sequence[Episode]) -> None:
    """Add a film of each task's first failure at each stage. Where those are too many, every task gets one first."""
    firsts: dict[str, dict[str | None, tuple[int, Episode]]] = {}
    for task in dict.fromkeys(episode.task for episode in episodes):
        for number, episode in enumerate(each for each in episodes if each.task == task):
            if not episode.success:
                firsts.setdefault(task, {}).setdefault(episode.stage, (number, episode))
    ranked = [(rank, failure) for stages in firsts.values() for rank, failure in enumerate(stages.values())]
    chosen = [failure for _, failure in sorted(ranked, key=lambda pair: pair[0])[:_MAX_FAILURES]]
    chosen.sort(key=lambda failure: failure[1].spec.task)

    fps = max(round(env.action_spec.rate_hz / _FAILURE_STRIDE), 1)
    with progress("Filming failures", len(chosen)) as advance:
        for number, episode in chosen:
            filmed = _filmed(env, episode.spec, episode.executed, _FAILURE_STRIDE)
            if filmed:
                report.video(side_by_side(filmed), fps, caption(episode, number))
            advance()


def caption(episode: Episode, number: int) -> str:
    """Return which episode of its task this is, and how it ended."""
    if episode.success:
        outcome = "succeeds"
    elif episode.diverged:
        outcome = "diverges"
    else:
        outcome = f"fails at the stage '{episode.stage}'" if episode.stage else "fails"
    return f"Episode {number} of {episode.task} {outcome}: {episode.instruction}"


def play_again(env: EnvAdapter, spec: EpisodeSpec, actions: np.ndarray, stride: int = 1) -> Episode:
    """Run actions [steps, A] from a start, and return the episode with a frame for every `stride` steps."""
    (episode,) = collect(env, Replay({spec.seed: actions}, stride, env.action_spec), [spec], keep_images=True)
    return episode


def side_by_side(episode: Episode) -> np.ndarray:
    """Return all cameras' frames as one film."""
    return np.concatenate(list(episode.images.values()), axis=2)


def _filmed(env: EnvAdapter, spec: EpisodeSpec, actions: np.ndarray, stride: int) -> Episode | None:
    """LIBERO is filmed in the fast engine at 256 px, whatever the policy saw.

    Another simulator films its own, so it must still be open, have a camera, and be able to repeat the start.
    """
    if not len(actions) or not leads():
        return None
    if env.is_libero:
        with closing(adapt_env(LiberoEnv(**env.scene, max_steps=len(actions)))) as camera_env:
            return play_again(camera_env, spec, actions, stride)
    return play_again(env, spec, actions, stride) if env.cameras and env.repeats_starts else None
