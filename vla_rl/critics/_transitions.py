"""Recorded episodes as transitions from one chunk to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from vla_rl._support.errors import Unusable
from vla_rl.critics._critic import QCritic
from vla_rl.data import Recording, read_steps
from vla_rl.types import Observation

_BATCH = 256


@dataclass(frozen=True)
class Transitions:
    features: Tensor  # [N, F]
    chunks: Tensor  # [N, H, A], scaled
    rewards: Tensor  # [N]
    discounts: Tensor  # [N]: on the value of what follows; 0 at an episode's end
    following: Tensor  # [N, F]
    returns: Tensor  # [N]: what the episode really earned from here
    succeeds: Tensor  # [N]

    def __getitem__(self, rows: np.ndarray) -> "Transitions":
        return Transitions(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def join(cls, parts: Sequence["Transitions"]) -> "Transitions":
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))


def chunk_reward(rewards: np.ndarray, inner_discount: float) -> float:
    """DEAS discounts the steps inside a chunk at a rate of their own."""
    return float(rewards @ inner_discount ** np.arange(len(rewards)))


def discounted_returns(rewards: np.ndarray, discount: float, stride: int = 1) -> np.ndarray:
    """Each reward is followed by the one `stride` places on."""
    returns = rewards.astype(np.float64)
    for index in reversed(range(len(rewards) - stride)):
        returns[index] += discount * returns[index + stride]
    return returns


@torch.no_grad()
def transitions(recording: Recording, critic: QCritic, discount: float, inner_discount: float) -> Transitions:
    """Every step costs 1 until success. A failure's end costs what never succeeding would, which is scaled to -1.

    A chunk starts every half horizon, and never reaches into another episode: the last ones repeat their last action.
    """
    if recording.success is None:
        raise Unusable(f"{recording.name} has no outcome. Record it with `vla-rl demos`, or add next.success.")
    horizon, length, policy = critic.horizon, recording.length, critic.policy
    wanted, state = read_steps(recording)
    actions = wanted if (ran := recording.column("executed_action")) is None else ran.astype(np.float32)
    stride = 1 + (horizon % 2 == 0)  # chunks that start within one horizon
    starts = np.arange(0, length, horizon // stride)
    features = []
    for rows in np.split(starts, range(_BATCH, len(starts), _BATCH)):
        images = {camera: recording.frames(camera, rows, critic.image_size) for camera in critic.cameras}
        obs = Observation(images, state[rows], [recording.instruction] * len(rows), rows)
        features.append(policy.features_of(policy.prepare_inputs(obs)))
    last = starts + horizon >= length
    costs = -1.0 * (starts[:, None] + np.arange(horizon) < length - 1)
    never = chunk_reward(np.ones(horizon), inner_discount) / (1 - discount)
    rewards = np.array([chunk_reward(row, inner_discount) for row in costs]) / never
    rewards[last & (not recording.success)] = -1.0
    states = torch.cat(features)
    return Transitions(
        states,
        critic._scaled(actions[(starts[:, None] + np.arange(horizon)).clip(max=length - 1)]),
        states.new_tensor(rewards),
        states.new_tensor(discount * ~last),
        states[(np.arange(len(starts)) + stride).clip(max=len(starts) - 1)],
        states.new_tensor(discounted_returns(rewards, discount, stride)),
        states.new_full((len(starts),), recording.success),
    )
