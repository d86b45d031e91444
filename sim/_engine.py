"""What the environment and its engines say to each other."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from vla_rl.sim._render.view import View
from vla_rl.sim._scenes.bundle import Bundle
from vla_rl.sim._scenes.starts import Start

IDLE = np.array([0, 0, 0, 0, 0, 0, -1.0])  # the action that holds the arm still, with the gripper open
SETTLE_STEPS = 10  # of that action, before an episode begins


@dataclass(frozen=True)
class Batch:
    """What every engine is told when it is made."""

    rows: int
    cameras: tuple[str, ...]
    image_size: int
    noisy: bool  # frames get the noise perturbation
    map_rows: Callable[..., Iterable]  # `map`, or a thread pool's


@dataclass(frozen=True)
class Reading:
    """A row at the end of a call."""

    state: np.ndarray  # [8]
    frames: np.ndarray  # uint8 [cameras, size, size, 3]
    sim_state: np.ndarray  # [1 + nq + nv]: time, qpos, qvel
    fixtures: np.ndarray  # [F, 7]
    report: np.ndarray  # see `_goals`
    steps: int = 0  # actions that ran in this call
    success: bool = False
    diverged: bool = False
    disputed: int = 0  # the official engine's steps in which our goal check gave another verdict


class Engine(Protocol):
    """A whole batch. Each call takes some of the rows, and answers for those."""

    def reset(self, starts: dict[int, Start]) -> dict[int, Reading]:
        """Put each of these rows at its start, settled."""

    def step(self, chunks: np.ndarray, allowed: dict[int, int]) -> dict[int, Reading]:
        """Run the first `allowed[row]` of each row's actions in `chunks` [B, H, 7]. Success or divergence stops it."""

    def observe(self) -> dict[str, Any]:
        """Return the observation of all rows."""

    def close(self) -> None:
        """Release what it holds."""


class Row(Protocol):
    """One scene of a `RowEngine`."""

    def reset(self, start: Start) -> Reading:
        """Go to `start`, and let the scene settle."""

    def step(self, actions: np.ndarray) -> Reading:
        """Run actions [H, 7]. Success or divergence stops it."""

    def close(self) -> None:
        """Release what it holds."""


class Renderer(Protocol):
    """Draws for all rows, from any thread."""

    def draw(self, bundle: Bundle, view: View) -> np.ndarray:
        """Return uint8 [cameras, size, size, 3], upright."""

    def close(self) -> None:
        """Release what it holds."""
