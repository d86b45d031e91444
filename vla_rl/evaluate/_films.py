"""Films of episodes, for reports."""

from contextlib import closing

import numpy as np

from vla_rl._adapters.env import EnvAdapter, adapt_env
from vla_rl._output.report import Report
from vla_rl._support.ranks import leads
from vla_rl.protocols import Env
from vla_rl.rollout import Replay, collect
from vla_rl.sim.env import LiberoEnv
from vla_rl.types import EpisodeSpec


def add_video(report: Report, env: Env | EnvAdapter, spec: EpisodeSpec, actions: np.ndarray, label: str) -> None:
    """Replay an episode's actions [steps, A], and add the film of every step to `report`.

    LIBERO is filmed in the fast engine at 256 px, whatever the policy saw. Another simulator films its own, so it must
    still be open, have a camera, and be able to repeat the start.
    """
    adapted = adapt_env(env)
    if not len(actions) or not leads():
        return
    if adapted.is_libero:
        with closing(adapt_env(LiberoEnv(**adapted.scene, max_steps=len(actions)))) as camera_env:
            _film(report, camera_env, spec, actions, label)
    elif adapted.cameras and adapted.repeats_starts:
        _film(report, adapted, spec, actions, label)


def _film(report: Report, env: EnvAdapter, spec: EpisodeSpec, actions: np.ndarray, label: str) -> None:
    replay = Replay({spec.seed: actions}, action_spec=env.action_spec)
    (episode,) = collect(env, replay, [spec], keep_images=True)
    side_by_side = np.concatenate([episode.images[camera] for camera in env.cameras], axis=2)
    report.video(side_by_side, round(env.action_spec.rate_hz), f"{label}: {episode.instruction}")
