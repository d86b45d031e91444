"""The imitation loss on a batch of demonstrated frames, in parts that fit a device."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vla_rl._adapters.actor import actor_traits
from vla_rl._adapters.imitation import Imitator
from vla_rl._distributed import sharding
from vla_rl._nn.microbatch import microbatches
from vla_rl._support import ranks
from vla_rl.data import Frames
from vla_rl.types import Observation


class ChunkTargets(NamedTuple):
    """Where in the data the chunks of N frames are."""

    frames: np.ndarray  # [N, H]: the frames whose actions make each chunk
    counted: np.ndarray  # [N, H]: whether each action enters the loss


def chunk_targets(
    episode: np.ndarray, disturbed: np.ndarray, horizon: int, rows: np.ndarray | None = None
) -> ChunkTargets:
    """Return the chunks that start at `rows`, or at all frames. `episode` and `disturbed` have a value a frame.

    A chunk ends with its episode. It also ends at a disturbance: what the expert did next answers a push that the
    chunk's first frame could not foresee.
    """
    if rows is None:
        rows = np.arange(len(episode))
    ahead = rows[:, None] + np.arange(horizon)
    frames = ahead.clip(max=len(episode) - 1)
    in_episode = (ahead == frames) & (episode[frames] == episode[rows, None])
    earlier_pushes = np.cumsum(disturbed[frames], axis=1) - disturbed[frames]
    return ChunkTargets(frames, in_episode & (earlier_pushes == 0))


class ImitationLoss:
    """One policy's loss on one data set."""

    def __init__(self, imitator: Imitator, data: Frames, during_rl: bool) -> None:
        self._imitator = imitator
        self._data = data
        self._during_rl = during_rl
        self._privileged = data.privileged if actor_traits(imitator.policy).needs_simulator else None
        self._horizon = imitator.horizon(self.observe(np.zeros(1, int)))

    def observe(self, rows: np.ndarray) -> Observation:
        """Return what the policy would have seen at these frames."""
        data = self._data
        return Observation(
            images={camera: data.images[camera][rows] for camera in self._imitator.policy.cameras},
            state=data.state[rows],
            instruction=data.instructions(rows),
            keys=np.stack([rows, np.zeros_like(rows)], axis=1).astype(np.int64),
            info={} if self._privileged is None else {"privileged": self._privileged[rows]},
        )

    def try_once(self) -> None:
        """Refuse a policy whose loss is faulty, before any long work."""
        rows = np.array([0, len(self._data.episode) - 1])
        self._imitator.try_once(self.observe(rows), self._data.actions[self._targets(rows).frames])

    def parts(
        self, rows: np.ndarray, microbatch: int | None, read: Callable[[np.ndarray], Any] | None = None
    ) -> Iterator[Tensor]:
        """Yield this rank's parts of the mean loss on `rows`. Each must be differentiated before the next is made.

        `read` returns the policy's inputs for some positions in `rows`. By default they are the frames as recorded.
        """
        targets = self._targets(rows)
        shares = self._data.weight[targets.frames] * targets.counted / targets.counted.sum()
        weights = torch.from_numpy(shares).float()
        own = np.arange(ranks.rank(), len(rows), ranks.size())
        for positions in microbatches(own, microbatch, sharding.is_sharded(self._imitator.policy)):
            is_filler = len(positions) == 0
            if is_filler:  # sharded ranks run each pass together, so this one runs a frame that does not count
                positions = np.zeros(1, int)
            inputs = read(positions) if read else self._imitator.prepare(self.observe(rows[positions]))
            actions = self._data.actions[targets.frames[positions]]
            losses = self._imitator.loss(inputs, actions, self._during_rl).mean(-1)  # [B, H]
            part = (losses.cpu() * weights[positions]).sum()
            yield 0 * part if is_filler else part

    def _targets(self, rows: np.ndarray) -> ChunkTargets:
        return chunk_targets(self._data.stretch, self._data.disturbed, self._horizon, rows)
