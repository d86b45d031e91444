"""What the environment and its engines say to each other."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.sim._bundle import Bundle
from vla_rl.sim._placement import Layout
from vla_rl.sim._render.view import Look, View
from vla_rl.types import on_host

IDLE = np.array([0, 0, 0, 0, 0, 0, -1.0])
SETTLE_STEPS = 10


@dataclass(frozen=True)
class Start:
    """An episode's scene before it has settled."""

    layout: Layout
    look: Look
    instruction: str
    noise_seed: int
    official: tuple[int, int] | None = None  # the seed and draw from which LIBERO takes the fixtures' poses


@dataclass(frozen=True)
class Reading:
    """A row at the end of a call."""

    state: np.ndarray  # [8]
    frames: np.ndarray  # uint8 [cameras, size, size, 3]
    sim_state: np.ndarray
    fixtures: np.ndarray  # [F, 7]
    report: np.ndarray  # see _goals
    steps: int = 0
    success: bool = False
    diverged: bool = False
    disputed: int = 0  # the official engine's steps in which our goal check gave another verdict


class Engine(Protocol):
    """A whole batch. Each call takes some of the rows, and answers for those."""

    def reset(self, episodes: dict[int, tuple[Bundle, Start]]) -> dict[int, Reading]: ...

    def step(self, chunks: np.ndarray, allowed: dict[int, int]) -> dict[int, Reading]:
        """Run so many of each row's actions in `chunks` [B, H, 7], stopping at success or divergence."""

    def observe(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


class Row(Protocol):
    def reset(self, bundle: Bundle, start: Start) -> Reading: ...

    def step(self, actions: np.ndarray) -> Reading:
        """Run actions [H, 7], stopping at success or divergence."""

    def close(self) -> None: ...


class Renderer(Protocol):
    def draw(self, bundle: Bundle, view: View) -> np.ndarray: ...

    def close(self) -> None: ...


def arm_state(position: np.ndarray, quat: np.ndarray, fingers: np.ndarray) -> np.ndarray:
    """Position, axis-angle of a wxyz quaternion, and fingers. The angle lies near pi, so it must not be wrapped."""
    w = min(max(quat[0], -1.0), 1.0)
    scale = 2 * math.acos(w) / math.sqrt(1 - w * w) if abs(w) < 1 else 0.0
    return np.concatenate([position, quat[1:] * scale, fingers], dtype=np.float32)


def names(value: str | Sequence[str] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(dict.fromkeys(value or ()))


def checked_chunks(actions: Any, rows: int, size: int) -> np.ndarray:
    """float64 [rows, H, size]."""
    try:
        chunks = np.array(on_host(actions.double()) if hasattr(actions, "detach") else actions, np.float64, order="C")
    except (TypeError, ValueError):
        raise UserError(f"Actions must be an array of numbers, [B, {size}] or [B, H, {size}].") from None
    if chunks.ndim not in (2, 3) or (len(chunks), chunks.shape[-1]) != (rows, size) or not chunks.size:
        raise UserError(f"Actions must have shape [{rows}, {size}] or [{rows}, H, {size}], not {list(chunks.shape)}.")
    if not np.isfinite(chunks).all():
        row = np.argwhere(~np.isfinite(chunks))[0, 0]
        raise UserError(f"The action of row {row} holds NaN or infinity, so no row moved. Check the policy's output.")
    return chunks.reshape(rows, -1, size)
