"""CQN (arXiv 2407.07787) and CQN-AS (2411.12155): a coarse-to-fine critic over the edit, with no actor."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl._settings.algorithms import CQNSettings
from vla_rl.algorithms._off_policy.algorithm import FromReplay
from vla_rl.algorithms._off_policy.learner import Learner, check_bounded, follow, generator_from
from vla_rl.algorithms._off_policy.replay import Rows, return_range, returns_over
from vla_rl.policies import ZoomingEditor, bins_of, centres_of

_TARGET_EVERY = 2


@dataclass(kw_only=True)
class CQN(CQNSettings, FromReplay):
    """Learns edits as `OffPolicy` does, but by zooming in on a critic's best bins. `sequence` above 1 is CQN-AS."""

    def _editor(self) -> dict[str, Any]:
        return {"kind": "zooming", "parts": self.sequence, "edit_penalty": self.edit_penalty}

    def _new_learner(self) -> Learner:
        return _QLearning(self.actor.editor, self)


class _QLearning(Learner):
    """Every level and number has its own Q, and all of them regress on the same return.

    The editor is the target network, as in the paper. Its choices vary less than those of the one that is trained.
    """

    def __init__(self, editor: Any, settings: CQNSettings) -> None:
        super().__init__(settings)
        self.online = copy.deepcopy(editor)
        weights = self.online.network.parameters()
        self.optimizers = {"critics": torch.optim.Adam(weights, settings.critic_learning_rate, fused=True)}

    def update(self, editor: ZoomingEditor, rows: Rows, count: int, rng: np.random.Generator) -> dict[str, float]:
        settings = self._settings
        situations = editor.scaler(rows.situations)
        returns = returns_over(rows, settings.return_steps, settings.gamma)
        low, high = return_range(rows, settings.gamma)
        is_good = rows.succeeds | rows.guided
        good = is_good.nonzero()[:, 0]
        generator = generator_from(rng)
        errors = []
        for step in range(count):
            batch = self._draw(len(rows), good, generator)
            with torch.no_grad():
                following = situations[returns.successors[batch]]
                _, later = _values(editor, following, self.online(following))
                targets = returns.rewards[batch] + returns.discounts[batch] * later.mean((1, 2, 3)).clamp(low, high)
            every, taken = _values(self.online, editor.scaler.blurred(situations[batch], generator), rows.edits[batch])
            error = (taken - targets[:, None, None, None]).square().mean()
            imitation = (margin_loss(every, taken, settings.margin).mean((1, 2)) * is_good[batch]).mean()
            self._step("critics", error + settings.imitate_successes * imitation)
            errors.append(error.item())
            check_bounded(taken, high - low)
            if step % _TARGET_EVERY == _TARGET_EVERY - 1:
                follow(editor.network, self.online.network)
        with torch.no_grad():
            size = editor(situations[batch]).square().mean().sqrt()
        return {"critic_loss": float(np.mean(errors)), "q": taken.mean().item(), "edit_size": size.item()}


def _values(editor: ZoomingEditor, situations: Tensor, edits: Tensor) -> tuple[Tensor, Tensor]:
    """Q of every bin [B, L, D, K] on the way to these edits, and of their own bins [B, L, D, 1]."""
    bins = bins_of(edits)
    centres = centres_of(bins)
    earlier = torch.cat([torch.zeros_like(centres[:, :1]), centres[:, :-1]], 1)
    every = editor.values(situations, earlier, torch.arange(bins.shape[1]))
    return every, every.gather(-1, bins[..., None])


def margin_loss(every: Tensor, shown: Tensor, margin: float) -> Tensor:
    """Return the mean over bins [..., K] of how far the shown bin's Q [..., 1] is from leading by `margin`."""
    return (margin - shown + every).relu().mean(-1)
