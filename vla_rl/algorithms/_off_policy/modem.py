"""MoDem-V2 (arXiv 2309.14236): cautious planning, one decision ahead, in a learned model of situations."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from vla_rl._settings.algorithms import MoDemSettings
from vla_rl.algorithms._off_policy.algorithm import OffPolicy
from vla_rl.algorithms._off_policy.learner import Learner, generator_from
from vla_rl.algorithms._off_policy.replay import Rows
from vla_rl.algorithms._off_policy.td3 import TD3
from vla_rl.policies import Edited

_SITUATION_WEIGHT = 2.0
_REWARD_WEIGHT = 0.5
_MODEL_EVERY = 2  # critic updates


@dataclass(kw_only=True)
class MoDem(MoDemSettings, OffPolicy):
    """`OffPolicy`, whose editor tries candidates in a model and takes the best that its critics agree on."""

    def _editor(self) -> dict[str, Any]:
        return {"kind": "planning", "critics": self.critics, "caution": self.caution, "gamma": self.gamma}

    def _new_learner(self) -> Learner:
        return _WithModel(self.actor, self)


class _WithModel(TD3):
    def __init__(self, actor: Edited, settings: MoDemSettings) -> None:
        super().__init__(actor, settings)
        editor: Any = actor.editor
        self.optimizers["model"] = torch.optim.Adam(
            editor.model.parameters(), settings.critic_learning_rate, fused=True
        )

    def update(self, editor: Any, rows: Rows, count: int, rng: np.random.Generator) -> dict[str, float]:
        metrics = super().update(editor, rows, count, rng)
        situations = editor.scaler(rows.situations)
        good = rows.succeeds.nonzero()[:, 0]
        generator = generator_from(rng)
        for _ in range(count // _MODEL_EVERY + 1):
            batch = self._draw(len(rows), good, generator)
            predicted, rewards = editor.predict(situations[batch], rows.edits[batch, None])
            goes_on = rows.remaining[batch] > 1
            misses = (predicted[:, 0] - situations[batch + goes_on]).square().mean(1) * goes_on
            reward_misses = (rewards[:, 0] - rows.rewards[batch]).square()
            loss = (_SITUATION_WEIGHT * misses + _REWARD_WEIGHT * reward_misses).mean()
            self._step("model", loss)
        editor.critics.load_state_dict(self.critics.state_dict())
        editor.handover.fill_(min(rows.episodes / self._settings.handover, 1))
        return metrics | {"model_loss": loss.item()}
