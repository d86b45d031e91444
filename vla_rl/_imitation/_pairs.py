"""The second loss of a policy that is also its own critic: how far one frame of a success is ahead of another."""

import numpy as np
from torch import Tensor

from vla_rl._support.errors import UserError
from vla_rl.data import Frames
from vla_rl.policies import Mini
from vla_rl.progress import done_labels

_CLIPS = 8
_FRAMES = 4  # of a clip: its last, and others at random


class PairLoss:
    """Progress is labelled by time, in the episodes that did not fail and are not held out."""

    def __init__(self, policy: Mini, data: Frames) -> None:
        self._policy = policy
        self._data = data
        taught = [
            episode.success is not False and index not in data.held_out for index, episode in enumerate(data.used)
        ]
        if not any(taught):
            raise UserError("policy.critic learns from episodes that succeed, and the data have none. Leave it out.")
        lengths = np.bincount(data.episode)
        self._firsts = (lengths.cumsum() - lengths)[taught]
        self._lengths = lengths[taught]

    def __call__(self, rng: np.random.Generator) -> Tensor:
        """Return the loss on a few random clips."""
        episodes = rng.integers(len(self._firsts), size=(_CLIPS, 1))
        progress = rng.random((_CLIPS, _FRAMES))
        progress[:, -1] = 1
        rows = self._firsts[episodes] + (progress * (self._lengths[episodes] - 1)).round().astype(int)

        assert self._policy.pair_head
        images = {camera: self._data.images[camera][rows.ravel()] for camera in self._policy.cameras}
        vectors = self._policy.frame_vectors(images, self._data.instructions(rows.ravel())).unflatten(0, rows.shape)
        done = done_labels(progress)
        return self._policy.pair_head.loss(vectors, vectors.new_tensor(progress), vectors.new_tensor(done))
