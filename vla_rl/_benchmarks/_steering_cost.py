"""What a steered decision costs, against one plain sample in the same run."""

import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl.checkpoint import load_policy
from vla_rl.critics import QCritic
from vla_rl.protocols import Actor
from vla_rl.sim.env import LiberoEnv
from vla_rl.steering import Steered
from vla_rl.types import Observation

_ROUNDS = 9
_CALLS = 30  # of each actor, in a round


def steering_cost(policy_path: Path, critic_path: Path) -> dict[str, Any]:
    """Return the median and range of the ratio of CPU times on one thread, for 16 candidates, by batch size."""
    torch.set_num_threads(1)
    policy = load_policy(policy_path)
    steered = Steered(policy, QCritic.load(critic_path, policy=policy), 16)
    result = {}
    for rows in (1, 16):
        with closing(LiberoEnv(rows, policy.trained_on["tasks"], policy.cameras, policy.image_size)) as env:
            frames, info = env.reset(seed=0)
        obs = Observation(frames, frames["state"], info["instruction"], np.arange(2 * rows).reshape(rows, 2))
        ratios = [_ratio(steered, policy, obs) for _ in range(_ROUNDS)]
        result[f"batch of {rows}"] = {"median": float(np.median(ratios)), "range": [min(ratios), max(ratios)]}
    return result


def _ratio(steered: Actor, plain: Actor, obs: Observation) -> float:
    """The two take turns, so that a change in the machine's speed falls on both."""
    steered_seconds = 0.0
    plain_seconds = 0.0
    for _ in range(_CALLS):
        plain_seconds += _cpu_seconds(plain, obs)
        steered_seconds += _cpu_seconds(steered, obs)
    return steered_seconds / plain_seconds


def _cpu_seconds(actor: Actor, obs: Observation) -> float:
    started = time.process_time()
    actor.sample(obs, False)
    return time.process_time() - started
