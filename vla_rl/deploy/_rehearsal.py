"""Publish a LIBERO scene as a ROS 2 arm, to try a deployment with no hardware."""

from contextlib import closing
from typing import Any

import numpy as np

from vla_rl._settings.deploy import RehearseSettings
from vla_rl._settings.fields import checked
from vla_rl._support.errors import UserError
from vla_rl.evaluate import MakeEnv, evaluation_specs
from vla_rl.real import Profile, check_simulated_profile, require_ros_extra, run_simulated_arm
from vla_rl.rollout import reset_rows
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.types import RESERVED_PLACEMENTS, EpisodeSpec, Observation

_MAX_STEPS = 1_000_000  # 14 hours: the deployment ends episodes, and not the scene


@checked(RehearseSettings)
def rehearse(
    profile: Profile,
    make_env: MakeEnv,
    *,
    starts: str = RehearseSettings.starts,
    operator: str = RehearseSettings.operator,
    guidance: float = RehearseSettings.guidance,
    guard: bool = RehearseSettings.guard,
    seed: int = RehearseSettings.seed,
) -> None:
    """Run the simulated arm, in real time, until it is interrupted."""
    require_ros_extra()
    scripted = operator == "scripted"
    check_simulated_profile(profile, scripted)
    with closing(make_env(cameras=tuple(profile.cameras), max_steps=_MAX_STEPS, threads=1)) as env:
        if len(env.tasks) > 1:
            raise UserError("A simulated arm has one scene. Name one task, as in env.tasks=libero_object/0.")
        scene = _LiberoScene(env, starts, seed)
        rng = np.random.default_rng([seed, 1])
        run_simulated_arm(profile, scene, scripted=scripted, guidance=guidance, guard=guard, rng=rng)


class _LiberoScene:
    """One row of LIBERO, with its starts and its scripted expert."""

    obs: dict[str, Any]
    info: dict[str, Any]

    def __init__(self, env: LiberoEnv, starts: str, seed: int) -> None:
        self._env = env
        self._fixed_starts = None if starts == "fresh" else evaluation_specs(env, starts, None)
        self._rng = np.random.default_rng(seed)
        self._expert = ScriptedExpert()

    def reset(self, number: int) -> None:
        """Set the scene for an episode. They count from 0."""
        if self._fixed_starts:
            spec = self._fixed_starts[number % len(self._fixed_starts)]
        else:
            spec = EpisodeSpec(task=0, seed=0, placement=int(self._rng.integers(RESERVED_PLACEMENTS)))
        self.obs, self.info = reset_rows(self._env, {0: spec}, first=True)

    def step(self, action: np.ndarray) -> None:
        """Run one action [7]."""
        self.obs, _, _, _, self.info = self._env.step(action[None])

    def expert_action(self) -> np.ndarray:
        """Return the action [7] that the scripted expert would take now."""
        observation = Observation({}, self.obs["state"], [], np.zeros((1, 2), np.int64), self.info)
        return self._expert.sample(observation).actions[0, 0]
