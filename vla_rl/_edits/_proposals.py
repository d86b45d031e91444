"""What a frozen policy would do, and all that an editor or a critic is told of the moment."""

from typing import NamedTuple

import numpy as np
import torch

from vla_rl._adapters.policy import greedy_with_features
from vla_rl._edits._networks import Sizes
from vla_rl.protocols import Actor
from vla_rl.types import Observation, on_host

_BATCH = 16
_PRIVILEGED_UNIT = 0.05  # metres: offsets are read finely below this, and coarsely above


class Proposal(NamedTuple):
    """A frozen policy's decision for each of B rows."""

    chunks: np.ndarray  # [B, H, A]: its greedy chunk
    situations: np.ndarray  # float32 [B, X]: its features, and then the numbers of `sizes.numbers`
    sizes: Sizes


@torch.no_grad()
def propose(policy: Actor, obs: Observation, privileged: bool = False) -> Proposal:
    """Run `policy` once. With `privileged`, the simulator's truth takes the place of its features."""
    chunks, features = greedy_with_features(policy, obs)
    numbers = [on_host(obs.state), chunks.mean(1)]
    if privileged:
        features = features[:, :0]
        numbers.append(np.arcsinh(np.asarray(obs.info["privileged"]) / _PRIVILEGED_UNIT))
    situations = np.concatenate([features, *numbers], axis=1, dtype=np.float32)
    return Proposal(chunks, situations, Sizes(features.shape[1], situations.shape[1] - features.shape[1]))


def propose_along(
    policy: Actor, images: dict[str, np.ndarray], states: np.ndarray, instructions: list[str]
) -> Proposal:
    """Return the proposal for each of an episode's recorded moments."""
    parts = []
    for first in range(0, len(states), _BATCH):
        rows = slice(first, first + _BATCH)
        frames = {camera: images[camera][rows] for camera in policy.cameras}
        keys = np.zeros((len(states[rows]), 2), np.int64)
        parts.append(propose(policy, Observation(frames, states[rows], instructions[rows], keys)))
    chunks = np.concatenate([part.chunks for part in parts])
    return Proposal(chunks, np.concatenate([part.situations for part in parts]), parts[0].sizes)
