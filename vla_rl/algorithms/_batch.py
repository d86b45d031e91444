"""An iteration's decisions, a row each. Every rank knows all rows, and can score those whose traces it holds.

Shapes: N decisions, K random choices along a chunk, A numbers in an action, U probability ratios in a decision.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vla_rl._distributed import collective
from vla_rl._support.errors import UserError
from vla_rl.algorithms._maths import loss_weights, pool_log_ratios
from vla_rl.types import Episode


@dataclass(frozen=True)
class Decisions:
    """N decisions that the policy has just scored, as a loss gets them. The tensors are on the CPU.

    U counts a decision's probability ratios: K x A, K or 1, as `ratio` is token, action or chunk.
    """

    trace: dict[str, np.ndarray]  # [N, ...]: what the policy was given to score
    log_prob: Tensor  # [N, K, A], under the present weights, with gradient
    old_log_prob: Tensor  # [N, K, A], under the weights that the update began with
    entropy: Tensor  # [N, K, A], with gradient
    ratio: Tensor  # [N, U], with gradient
    advantage: Tensor  # [N, 1]
    executed: Tensor  # bool [N, K]: false for the actions after an episode's end


class Batch:
    """All of an update's decisions."""

    def __init__(
        self, episodes: Sequence[Episode], advantages: Sequence[np.ndarray], level: str, length_normalised: bool
    ) -> None:
        if any(episode.log_prob is None for episode in episodes):
            raise UserError(
                "These actions were not drawn by the policy itself, so they have no ratio. Train it unsteered."
            )
        lengths = [len(episode.steps) for episode in episodes]
        if [np.shape(each) for each in advantages] != [(length,) for length in lengths]:
            raise UserError("The advantages must be one array [T] for each episode, with a number for each decision.")
        self._episodes = episodes
        self._episode = np.repeat(np.arange(len(episodes)), lengths)  # [N]: each row's episode
        self._decision = np.concatenate([np.arange(length) for length in lengths])  # [N]: and its place there

        self.held = np.array([bool(episode.trace) for episode in episodes])[self._episode]  # [N]: by this rank
        self.old_log_prob = torch.from_numpy(np.concatenate([np.asarray(episode.log_prob) for episode in episodes]))
        self.reference_log_prob: Tensor | None = None  # [N, K, A], under the policy that the run began with
        self.advantage = torch.from_numpy(np.concatenate(advantages)).float()[:, None]

        steps = torch.from_numpy(np.concatenate([episode.steps for episode in episodes]))
        succeeded = torch.tensor([episode.success for episode in episodes])[self._episode]
        self.executed = torch.arange(self.old_log_prob.shape[1]) < steps[:, None]  # [N, K]
        self.executed_in_success = self.executed & succeeded[:, None]  # [N, K]
        self.counted = pool_log_ratios(self.old_log_prob, self.executed, level).counted  # [N, U]
        self.weights = loss_weights(self.counted, torch.from_numpy(self._episode), length_normalised)  # [N, U]

    def __len__(self) -> int:
        return len(self._episode)

    def split_decisions(self, size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Shuffle the rows into minibatches of about `size`."""
        count = max(round(len(self) / size), 1)
        return np.array_split(rng.permutation(len(self)), count)

    def split_episodes(self, size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Shuffle the rows into minibatches of about `size` whole episodes."""
        count = max(round(len(self._episodes) / size), 1)
        parts = np.array_split(rng.permutation(len(self._episodes)), count)
        return [np.flatnonzero(np.isin(self._episode, part)) for part in parts]

    def trace(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return these rows' traces. They are picked one by one, since joining all first would double the memory."""
        picked = [(self._episodes[int(self._episode[row])].trace, self._decision[row]) for row in rows]
        names = picked[0][0].keys()
        return {name: np.array([trace[name][decision] for trace, decision in picked]) for name in names}

    def spare_trace(self) -> dict[str, np.ndarray]:
        """Return one row from whichever rank has any, for a rank that must run the policy and has nothing to score."""
        own = np.flatnonzero(self.held)[:1]
        offered = collective.gather(self.trace(own) if len(own) else {})
        trace = next(trace for trace in offered if trace)
        return {name: values.copy() for name, values in trace.items()}
