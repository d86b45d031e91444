"""Recorded episodes as transitions from one chunk to the next."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vla_rl._adapters.actor import framing_of
from vla_rl._support.errors import Unusable
from vla_rl._support.framing import Framing
from vla_rl.critics._critic import QCritic
from vla_rl.data import Recording, read_framed, read_instructions, read_steps
from vla_rl.types import Observation

_ENCODING_BATCH = 256


@dataclass(frozen=True)
class Transitions:
    """N chunks that ran, each with the states before and after it."""

    features: Tensor  # [N, F]
    chunks: Tensor  # [N, H, A], scaled
    rewards: Tensor  # [N]
    discounts: Tensor  # [N]: on the value of the next state; 0 at an episode's end
    next_features: Tensor  # [N, F]
    returns: Tensor  # [N]: what the episode really earned from here
    succeeds: Tensor  # [N]: the episode's outcome, 1 or 0
    weights: Tensor  # [N]: how often each is drawn, by its data set

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, rows: np.ndarray) -> "Transitions":
        return Transitions(**{name: column[rows] for name, column in vars(self).items()})

    @classmethod
    def join(cls, parts: Sequence["Transitions"]) -> "Transitions":
        """Return all of these, one after another."""
        return cls(**{name: torch.cat([vars(part)[name] for part in parts]) for name in vars(parts[0])})


def chunk_reward(rewards: np.ndarray, inner_discount: float) -> float:
    """Return the sum of a chunk's rewards [H]. DEAS discounts them at a rate of their own."""
    return float(rewards @ inner_discount ** np.arange(len(rewards)))


def discounted_returns(rewards: np.ndarray, discount: float, stride: int = 1) -> np.ndarray:
    """Return the discounted sum from each reward on, where each is followed by the one `stride` places later."""
    returns = rewards.astype(np.float64)
    for index in reversed(range(len(rewards) - stride)):
        returns[index] += discount * returns[index + stride]
    return returns


@torch.no_grad()
def read_transitions(recording: Recording, critic: QCritic, discount: float, inner_discount: float) -> Transitions:
    """Return an episode's transitions.

    Every step costs 1 until success. A failure's end costs what never succeeding would, which is scaled to -1.
    A chunk starts every half horizon, and never reaches into another episode: the last ones repeat their last action.
    """
    if recording.success is None:
        raise Unusable(f"{recording.name} has no outcome. Record it with `vla-rl demos`, or add next.success.")
    steps = read_steps(recording)
    executed = recording.column("executed_action")
    actions = steps.actions if executed is None else executed.astype(np.float32)

    horizon = critic.horizon
    last_step = recording.length - 1
    starts_per_horizon = 2 if horizon % 2 == 0 else 1
    starts = np.arange(0, recording.length, horizon // starts_per_horizon)
    chunk_steps = starts[:, None] + np.arange(horizon)  # [N, H]
    ends_episode = starts + horizon > last_step
    successors = (np.arange(len(starts)) + starts_per_horizon).clip(max=len(starts) - 1)

    step_rewards = np.where(chunk_steps < last_step, -1.0, 0.0)
    cost_of_never = chunk_reward(np.ones(horizon), inner_discount) / (1 - discount)
    rewards = np.array([chunk_reward(row, inner_discount) for row in step_rewards]) / cost_of_never
    if not recording.success:
        rewards[ends_episode] = -1.0

    features = _encode(recording, steps.state, starts, critic)
    return Transitions(
        features=features,
        chunks=critic.scale(critic.policy.on_device(actions[chunk_steps.clip(max=last_step)])),
        rewards=features.new_tensor(rewards),
        discounts=features.new_tensor(np.where(ends_episode, 0.0, discount)),
        next_features=features[successors],
        returns=features.new_tensor(discounted_returns(rewards, discount, starts_per_horizon)),
        succeeds=features.new_full((len(starts),), recording.success),
        weights=features.new_full((len(starts),), recording.weight),
    )


def _encode(recording: Recording, state: np.ndarray, frames: np.ndarray, critic: QCritic) -> Tensor:
    instructions = read_instructions(recording)
    framing = framing_of(critic) or Framing(critic.image_size)
    features = []
    for first in range(0, len(frames), _ENCODING_BATCH):
        rows = frames[first : first + _ENCODING_BATCH]
        images = {camera: read_framed(recording, camera, rows, framing, camera) for camera in critic.cameras}
        keys = np.zeros((len(rows), 2), np.int64)  # nothing is drawn
        features.append(critic.encode(Observation(images, state[rows], instructions[rows].tolist(), keys)))
    return torch.cat(features)
