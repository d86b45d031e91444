"""An edit is one offset that is added to every action of a chunk.

A hundred episodes hold about 2,000 decisions. That is enough to learn the effect of a few numbers, but not of a
whole chunk's.

Shapes: B rows, H actions in a chunk, A numbers in an action, D of them that may be edited.
"""

from collections.abc import Sequence

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.types import ActionSpec

_CHANGE_LIMIT = 0.5  # for commands that are changes, of their range of -1 to 1
_TARGET_LIMIT = 0.05  # radians, for commands that are targets

# Exploration, as a share of the limits. Noise that is new at every decision hardly moves an arm whose policy steers
# back, so most of it is held for a while.
_FRESH_NOISE = 0.14
_HELD_NOISE = 0.2
_HELD_STEPS = 32
_WIDTHS = (0.5, 1.4)  # each episode's noise is scaled by a factor in this range: scenes differ in how much they need
_NOISE_STREAM = 7  # keeps these draws apart from the policy's own


class EditSpace:
    """Edits are [..., D], from -1 to 1. `limits` has, for each of an action's numbers, what an edit of 1 adds to it.

    With several `parts`, an edit is a sequence: one offset for each stretch of the chunk, one after another.
    """

    def __init__(self, action_spec: ActionSpec, limits: Sequence[float] | None = None, parts: int = 1) -> None:
        self.limits = [float(limit) for limit in limits or _usual_limits(action_spec)]
        if len(self.limits) != action_spec.size:
            raise UserError(
                f"edit_limits needs one number for each of an action's {action_spec.size}, not {len(self.limits)}."
            )
        self._numbers = np.flatnonzero(self.limits)
        self._limits = np.array(self.limits, np.float32)[self._numbers]
        self._cut = 1 if is_clipped(action_spec) else np.inf  # environments cut commands there
        self._parts = parts
        self.size = parts * len(self._numbers)

    def apply(self, chunks: np.ndarray, edits: np.ndarray) -> np.ndarray:
        """Return chunks [..., H, A] with edits [..., D] added."""
        offsets = np.zeros((*edits.shape[:-1], self._parts, len(self.limits)), np.float32)
        offsets[..., self._numbers] = edits.reshape(*edits.shape[:-1], self._parts, len(self._numbers)) * self._limits
        horizon = chunks.shape[-2]
        return chunks + offsets[..., np.arange(horizon) * self._parts // horizon, :]

    def between(self, proposed: np.ndarray, taken: np.ndarray, steps: np.ndarray | None = None) -> np.ndarray:
        """Return the edits [..., D] that come closest to turning `proposed` chunks into those that were `taken`.

        They may lie beyond the limits. With `steps` [...], only so many of each chunk's actions count.
        Every part gets the same offset.
        """
        taken = taken.clip(-self._cut, self._cut)
        counted = np.abs(taken) < self._cut
        if steps is not None:
            counted = counted & (np.arange(taken.shape[-2]) < steps[..., None])[..., None]
        differences = (taken - proposed)[..., self._numbers]
        counted = counted[..., self._numbers]
        # Where every command was cut, the edit is at least what it took to reach the cut.
        at_least = (taken - proposed.clip(-1, 1))[..., 0, self._numbers]
        means = (differences * counted).sum(-2) / counted.sum(-2).clip(1)
        return np.tile(np.where(counted.any(-2), means, at_least) / self._limits, self._parts).astype(np.float32)

    def explore(self, keys: np.ndarray) -> np.ndarray:
        """Return noise [B, D] to add to edits, from each row's episode seed and step."""
        return np.array([self._noise(seed, step) for seed, step in keys.tolist()], np.float32)

    def scatter(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        """Return independent edits [*shape, D] that are as wide as those of `explore`."""
        return rng.normal(0, np.hypot(_HELD_NOISE, _FRESH_NOISE), (*shape, self.size)).astype(np.float32)

    def _noise(self, seed: int, step: int) -> np.ndarray:
        of_episode = np.random.default_rng([seed, _NOISE_STREAM, 0])
        stretch = (step + int(of_episode.integers(_HELD_STEPS))) // _HELD_STEPS
        of_stretch = np.random.default_rng([seed, _NOISE_STREAM, 1, stretch])
        width = np.exp(of_stretch.uniform(*np.log(_WIDTHS)))
        held = np.tile(of_stretch.normal(0, _HELD_NOISE, len(self._numbers)), self._parts)
        fresh = np.random.default_rng([seed, _NOISE_STREAM, 2, step]).normal(0, _FRESH_NOISE, self.size)
        return width * (held + fresh)


def is_clipped(action_spec: ActionSpec) -> bool:
    """Return whether environments cut these commands at 1. They do so to changes, and not to targets."""
    return "delta" in action_spec.space or action_spec.space == "native"


def _usual_limits(action_spec: ActionSpec) -> list[float]:
    """A hand's turns are left alone: they seldom need mending, and each edited number costs episodes."""
    if action_spec.space == "end_effector_delta" and action_spec.size == 7:
        return [_CHANGE_LIMIT] * 3 + [0.0] * 3 + [_CHANGE_LIMIT]
    if is_clipped(action_spec):
        return [_CHANGE_LIMIT] * action_spec.size
    motion = [_TARGET_LIMIT / (scale or 1) for scale in action_spec.scale][: action_spec.size]
    return motion + [_CHANGE_LIMIT] * (action_spec.size - len(motion))
