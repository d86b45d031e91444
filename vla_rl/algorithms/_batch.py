"""An iteration's decisions, a row each. Every rank knows all rows, and can score those whose traces it holds."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from vla_rl._distributed import collective
from vla_rl._support.errors import UserError
from vla_rl.algorithms._maths import loss_weights, pool_log_ratios
from vla_rl.types import Episode


class Batch:
    def __init__(
        self, episodes: Sequence[Episode], advantages: Sequence[np.ndarray], level: str, length_normalised: bool
    ) -> None:
        if any(episode.log_prob is None for episode in episodes):
            raise UserError(
                "These actions were not drawn by the policy itself, so they have no ratio. Train it unsteered."
            )
        self._episodes, lengths = episodes, [len(episode.steps) for episode in episodes]
        self._episode = np.repeat(np.arange(len(episodes)), lengths)
        self._moment = np.concatenate([np.arange(length) for length in lengths])
        self.held = np.array([bool(episode.trace) for episode in episodes])[self._episode]
        self.old = torch.from_numpy(np.concatenate([np.asarray(episode.log_prob) for episode in episodes]))
        self.advantage = torch.from_numpy(np.concatenate(advantages)).float()[:, None]
        steps = torch.from_numpy(np.concatenate([episode.steps for episode in episodes]))
        self.ran = torch.arange(self.old.shape[1]) < steps[:, None]
        self.succeeded = torch.tensor([episode.success for episode in episodes])[self._episode, None] & self.ran
        self.units = pool_log_ratios(self.old, self.ran, level)[1]
        self.weights = loss_weights(self.units, torch.from_numpy(self._episode), length_normalised)

    def __len__(self) -> int:
        return len(self.old)

    def trace(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Rows are picked out of their episodes, since joining all traces first would double the memory."""
        picked = [(self._episodes[int(self._episode[row])].trace, self._moment[row]) for row in rows]
        return {name: np.array([trace[name][moment] for trace, moment in picked]) for name in picked[0][0]}

    def spare_trace(self) -> dict[str, np.ndarray]:
        """One row, from whichever rank has any, for a rank that must run the policy and has nothing to score."""
        own = np.flatnonzero(self.held)[:1]
        return next(
            {k: v.copy() for k, v in t.items()} for t in collective.gather(self.trace(own) if len(own) else {}) if t
        )


def microbatches(rows: np.ndarray, size: int | None, in_step: bool = False) -> Iterator[np.ndarray]:
    """With `in_step`, every rank yields as many, some of them empty: sharded ranks run each pass together."""
    size = size or max(len(rows), 1)
    count = -(-len(rows) // size)
    for index in range(max(collective.gather(count)) if in_step else count):
        yield rows[index * size : (index + 1) * size]
