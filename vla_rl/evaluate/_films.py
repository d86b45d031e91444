"""Films of episodes, for reports."""

from contextlib import closing, nullcontext

import numpy as np

from vla_rl._output.report import Report
from vla_rl._support.ranks import leads
from vla_rl.rollout import Replay, collect
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.gym import GymEnv
from vla_rl.types import Episode, EpisodeSpec

Env = LiberoEnv | GymEnv


def add_video(report: Report, env: Env, spec: EpisodeSpec, actions: np.ndarray, label: str) -> None:
    """Replay an episode's actions in the fast engine, to film every step at 256 px whatever the policy saw.

    Another simulator films its own, so it must still be open, have a camera, and be able to repeat the start.
    """
    other = isinstance(env, GymEnv)
    if not len(actions) or not leads() or (isinstance(env, GymEnv) and (not env.cameras or env.why_starts_differ)):
        return
    with nullcontext(env) if other else closing(LiberoEnv(**env.scene, max_steps=len(actions))) as studio:
        replay = Replay({spec.seed: actions})
        replay.action_spec = env.action_spec
        (episode,) = collect(studio, replay, [spec], keep_images=True)
    frames = np.concatenate([episode.images[camera] for camera in studio.cameras], axis=2)
    report.video(frames, round(env.action_spec.rate_hz), f"{label}: {episode.instruction}")


def outcome(episode: Episode) -> str:
    return "succeeds" if episode.success else "diverges" if episode.diverged else "fails"
