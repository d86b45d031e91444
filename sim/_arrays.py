"""Conversions that `LiberoEnv` and `GymEnv` share. They need no MuJoCo."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.types import on_host

STATE_SIZE = 8  # of `arm_state`


def arm_state(position: np.ndarray, quat: np.ndarray, fingers: np.ndarray) -> np.ndarray:
    """Return LIBERO's state: the hand's position, its quaternion wxyz as a rotation vector, and the two fingers.

    The angle lies near pi, so it must not be wrapped.
    """
    w = min(max(quat[0], -1.0), 1.0)
    scale = 2 * math.acos(w) / math.sqrt(1 - w * w) if abs(w) < 1 else 0.0
    return np.concatenate([position, quat[1:] * scale, fingers], dtype=np.float32)


def as_names(value: str | Sequence[str] | None) -> tuple[str, ...]:
    """Return one name, a list of them or None as a tuple without repeats."""
    if isinstance(value, str):
        return (value,)
    return () if value is None else tuple(dict.fromkeys(value))


def checked_chunks(actions: Any, rows: int, size: int) -> np.ndarray:
    """Return `actions` as float64 [rows, H, size]. They may be a tensor, and may lack the axis H."""
    try:
        if hasattr(actions, "detach"):
            actions = on_host(actions.double())  # NumPy has no bfloat16
        chunks = np.array(actions, np.float64, order="C")
    except (TypeError, ValueError):
        raise UserError(f"Actions must be an array of numbers, [B, {size}] or [B, H, {size}].") from None
    if chunks.ndim not in (2, 3) or len(chunks) != rows or chunks.shape[-1] != size or not chunks.size:
        raise UserError(f"Actions must have shape [{rows}, {size}] or [{rows}, H, {size}], not {list(chunks.shape)}.")
    if not np.isfinite(chunks).all():
        row = np.argwhere(~np.isfinite(chunks))[0, 0]
        raise UserError(f"The action of row {row} holds NaN or infinity, so no row moved. Check the policy's output.")
    return chunks.reshape(rows, -1, size)
