"""A new `mini`, for a simulator whose reward can teach from nothing."""

from typing import Any

import numpy as np

from vla_rl._nn.devices import resolve_device
from vla_rl._nn.noise import seeded
from vla_rl._settings.fields import checked, rules
from vla_rl._settings.policies import MiniSettings
from vla_rl._settings.train import TrainSettings
from vla_rl._support.errors import UserError, check_choice
from vla_rl.policies import Mini
from vla_rl.sim.gym import GymEnv
from vla_rl.types import on_host

_RANDOM_MOVES = 20


@checked(TrainSettings)
def untrained_mini(env: GymEnv, settings: dict[str, Any], seed: int, device: str) -> Mini:
    """Return a `mini` that fits `env`, with its state scaled by a few random moves."""
    for key in settings:
        check_choice("key", f"policy.{key}", [f"policy.{name}" for name in rules(MiniSettings)])
    if settings.get("critic"):
        raise UserError("policy.critic is learned from demonstrations. Give it to `vla-rl sft`, and train that policy.")
    if settings.get("network") == "privileged":
        raise UserError("policy.network=privileged is for LIBERO. Here, give the true state's keys as env.state.")
    moves = np.random.default_rng(seed).uniform(-1, 1, (_RANDOM_MOVES, env.num_envs, env.action_spec.size))
    observations = [env.reset(seed=seed)[0], *(env.step(move)[0] for move in moves)]
    states = np.concatenate([on_host(obs["state"]) for obs in observations])
    arguments = {
        "cameras": env.cameras,
        "image_size": env.simulator["image_size"],
        "state_size": states.shape[1],
        "action_spec": env.action_spec,
        "head": "gaussian",
        "horizon": 1,
    }
    with seeded(seed):
        policy = Mini([env.tasks[0].instruction], **arguments | settings)
    policy.framing = {"filter": "area"}  # as the environment resizes
    action_bounds = np.outer([-1, 1], np.ones(env.action_spec.size))
    policy.fit_scaling(states, action_bounds)
    return policy.to(resolve_device(device))
