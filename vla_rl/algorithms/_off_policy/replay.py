"""Old experience: one row for each decision, with no frames.

Shapes: N rows, X numbers in a situation, D numbers in an edit.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vla_rl._edits import Sizes


@dataclass(frozen=True)
class Rows:
    """The decisions of whole episodes, in order."""

    situations: Tensor  # [N, X]
    edits: Tensor  # [N, D]: as they ran
    rewards: Tensor  # [N]
    remaining: Tensor  # int64 [N]: the decisions from this one to its episode's end, so 1 for the last
    succeeds: Tensor  # bool [N]: its episode's outcome
    guided: Tensor  # bool [N]: a person or an expert chose it
    hints: Tensor  # [N, any]: what only the critics read
    cues: Tensor  # [N, any]: what a reward that learns needs to pay the row anew

    @classmethod
    def of_episode(
        cls, situations: np.ndarray, edits: np.ndarray, rewards: np.ndarray, succeeds: np.ndarray, guided: np.ndarray
    ) -> "Rows":
        """Return one episode's rows."""
        numbers = [torch.tensor(column, dtype=torch.float32) for column in (situations, edits, rewards)]
        remaining = torch.arange(len(rewards), 0, -1)
        columns = [*numbers, remaining, torch.tensor(succeeds), torch.tensor(guided)]
        return cls.restored(dict(zip(cls.__dataclass_fields__, columns, strict=False)))

    @classmethod
    def restored(cls, columns: Mapping[str, Tensor]) -> "Rows":
        """Return the rows with these columns. Hints and cues that are not among them are empty."""
        nothing = torch.empty(len(columns["rewards"]), 0)
        return cls(**{"hints": nothing, "cues": nothing, **columns})

    def __len__(self) -> int:
        return len(self.rewards)

    def __add__(self, other: "Rows") -> "Rows":
        if not len(self):  # an empty replay does not know how wide hints and cues will be
            return other
        return Rows(**{name: torch.cat([column, vars(other)[name]]) for name, column in vars(self).items()})

    @property
    def episodes(self) -> int:
        """How many episodes they hold."""
        return int((self.remaining == 1).sum())

    def newest(self, count: int) -> "Rows":
        """Return the last `count` rows. An episode that loses its beginning is still sound."""
        return Rows(**{name: column[max(len(self) - count, 0) :] for name, column in vars(self).items()})


def no_rows(sizes: Sizes, edit_size: int) -> Rows:
    """Return an empty replay."""
    no_flags = np.empty(0, bool)
    return Rows.of_episode(np.empty((0, sum(sizes))), np.empty((0, edit_size)), np.empty(0), no_flags, no_flags)


@dataclass(frozen=True)
class Returns:
    """For each row, the discounted rewards of a few decisions, and where the critic takes over."""

    rewards: Tensor  # [N]
    discounts: Tensor  # [N]: 0 if the episode ends first
    successors: Tensor  # int64 [N]


def returns_over(rows: Rows, decisions: int, gamma: float) -> Returns:
    """Return each row's return over so many `decisions`.

    A time limit ends an episode as a failure does. Otherwise nothing would anchor the value of a policy that is stuck.
    """
    ahead = torch.arange(decisions)
    index = (torch.arange(len(rows))[:, None] + ahead).clamp(max=len(rows) - 1)
    weights = gamma**ahead * (ahead < rows.remaining[:, None])
    return Returns(
        rewards=(rows.rewards[index] * weights).sum(1),
        discounts=gamma**decisions * (rows.remaining > decisions),
        successors=(torch.arange(len(rows)) + decisions).clamp(max=len(rows) - 1),
    )


def return_range(rows: Rows, gamma: float) -> tuple[float, float]:
    """Return the bounds of a value: what any episode lost from some decision on, and what any gained."""
    low = 0.0
    high = 0.0
    to_go = 0.0
    for reward, remaining in zip(reversed(rows.rewards.tolist()), reversed(rows.remaining.tolist()), strict=True):
        to_go = reward + (gamma * to_go if remaining > 1 else 0)
        low = min(low, to_go)
        high = max(high, to_go)
    return low, high
