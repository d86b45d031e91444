"""Between the model's numbers and a robot's: action tokens, a data set's statistics, and LIBERO's gripper."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError

ACTION_SIZE = 7
STATE_SIZE = 8
BINS = 256
_EDGES = np.linspace(-1, 1, BINS)
_CENTRES = (_EDGES[:-1] + _EDGES[1:]) / 2


def from_tokens(tokens: np.ndarray) -> np.ndarray:
    """Return values in -1..1, for tokens that count from the first action token.

    A higher token is a lower value, and the first two are the same.
    """
    return _CENTRES[(BINS - 1 - tokens).clip(max=BINS - 2)]


def to_tokens(scaled: np.ndarray) -> np.ndarray:
    """Return the token of each value in -1..1."""
    return BINS - np.digitize(scaled, _EDGES)


def to_libero(actions: np.ndarray) -> np.ndarray:
    """Return actions with LIBERO's gripper, 1 closed and -1 open. The model's is 0 closed and 1 open."""
    gripper = -np.sign(2 * actions[..., -1:] - 1)
    return np.concatenate([actions[..., :-1], gripper], -1)


def from_libero(actions: np.ndarray) -> np.ndarray:
    """Return LIBERO's actions with the model's gripper."""
    gripper = (1 - actions[..., -1:]) / 2
    return np.concatenate([actions[..., :-1], gripper], -1)


@dataclass(frozen=True)
class Bounds:
    """A data set's 1st to 99th percentiles are the model's -1 to 1."""

    low: np.ndarray
    span: np.ndarray

    @classmethod
    def read(cls, statistics: dict[str, Any], key: str, part: str, size: int) -> "Bounds":
        """Return the bounds of `part`, "action" or "proprio". A number that its mask leaves out passes through."""
        try:
            entry = statistics[key][part]
            mask = entry.get("mask", [True] * len(entry["q01"]))
            low, high, mask = np.array([entry["q01"], entry["q99"], mask], float)
            span = high - low
            usable = span.ndim == 1 and np.isfinite(span).all() and (span >= 0).all() and span.any()
        except (KeyError, TypeError, ValueError, AttributeError):
            usable = False
        if not usable:
            raise UserError(f"The statistics {key} have no usable q01 and q99 for {part}. Use those from its training.")
        if len(low) != size:
            raise UserError(f"The statistics {key} have {len(low)} numbers for {part}. Use a checkpoint with {size}.")
        return cls(np.where(mask, low, -1), np.where(mask, span + 1e-8, 2))

    def scale(self, values: np.ndarray) -> np.ndarray:
        """Return the data set's values as the model's, cut to -1..1."""
        return (2 * (values - self.low) / self.span - 1).clip(-1, 1)

    def unscale(self, scaled: np.ndarray) -> np.ndarray:
        """Return the model's values in the data set's units."""
        return (scaled + 1.0) / 2 * self.span + self.low
