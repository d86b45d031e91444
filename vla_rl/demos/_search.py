"""Exploration that builds on its own successes.

A failing policy may succeed in a few of 200 independent tries, which tells a critic little. So most later episodes take
the noise of an earlier success, and change it a little. Successes become common, and each has failures close beside it.
"""

from collections.abc import Sequence

import numpy as np

from vla_rl._edit_space import EditSpace

_MIN_ROUND = 16  # episodes
_MAX_ROUNDS = 12
_FOLLOWING_SHARE = 0.75  # of the episodes, once there is a success; the others look for new ways
_INHERITED = 0.8
_OWN = 0.6  # their squares sum to 1, so the noise is as wide as an independent episode's
_PARENT_STREAM = 8  # keeps these draws apart from the noise


class Search:
    """The noise of each episode, by its seed. Until `follow` is called, all are independent."""

    def __init__(self, space: EditSpace) -> None:
        self._space = space
        self._parents: dict[int, int] = {}

    def follow(self, seeds: Sequence[int], successes: Sequence[int]) -> None:
        """Let the episodes with these `seeds` build on the earlier ones that were `successes`."""
        for seed in seeds:
            rng = np.random.default_rng([seed, _PARENT_STREAM])
            if successes and rng.random() < _FOLLOWING_SHARE:
                self._parents[seed] = successes[int(rng.integers(len(successes)))]

    def noise(self, keys: np.ndarray) -> np.ndarray:
        """Return edits [B, D], from each row's episode seed and step."""
        return np.array([self._noise(seed, step) for seed, step in keys.tolist()])

    def _noise(self, seed: int, step: int) -> np.ndarray:
        own = self._space.explore(np.array([[seed, step]]))[0]
        if seed not in self._parents:
            return own
        return _INHERITED * self._noise(self._parents[seed], step) + _OWN * own


def round_size(episodes: int) -> int:
    """Return how many of a task's `episodes` are played before their outcomes are used. The machine has no say."""
    return max(_MIN_ROUND, episodes // _MAX_ROUNDS)
