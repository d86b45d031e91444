"""What a steered decision costs, against one plain sample in the same run."""

import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl.checkpoint import load_policy
from vla_rl.critics import QCritic
from vla_rl.sim.env import LiberoEnv
from vla_rl.steering import Steered
from vla_rl.types import Observation

_ROUNDS, _CALLS = 9, 30


def steering_cost(policy_path: Path, critic_path: Path) -> dict[str, Any]:
    """For 16 candidates, by batch size: the median and range of the ratio of CPU times on one thread."""
    torch.set_num_threads(1)
    policy, result = load_policy(policy_path), {}
    actors = (policy, Steered(policy, QCritic.load(critic_path), 16))
    for rows in (1, 16):
        with closing(LiberoEnv(rows, policy.trained_on["tasks"], policy.cameras, policy.image_size)) as env:
            frames, info = env.reset(seed=0)
        obs = Observation(frames, frames["state"], info["instruction"], np.arange(2 * rows).reshape(rows, 2))
        seconds = np.zeros((_ROUNDS, 2))
        for turn, _, side in np.ndindex(_ROUNDS, _CALLS, 2):
            started = time.process_time()
            actors[side].sample(obs, False)
            seconds[turn, side] += time.process_time() - started
        ratios = seconds[:, 1] / seconds[:, 0]
        result[f"batch of {rows}"] = {"median": float(np.median(ratios)), "range": [ratios.min(), ratios.max()]}
    return result
