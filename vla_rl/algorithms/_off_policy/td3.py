"""The updates: TD3 on edits, with an ensemble of critics, and a pull towards the edits that a person chose."""

import copy

import numpy as np
import torch
from torch import Tensor

from vla_rl._edits import Ensemble, Sizes
from vla_rl._settings.algorithms import OffPolicySettings
from vla_rl.algorithms._off_policy.learner import Learner, check_bounded, follow, generator_from
from vla_rl.algorithms._off_policy.replay import Rows, return_range, returns_over
from vla_rl.policies import Edited, Editor

_EDITOR_EVERY = 2  # critic updates
_SMOOTHING = 0.1  # noise on the edit in a target, so that the editor cannot live on a narrow peak of Q
_MAX_SMOOTHING = 0.3
_MIN_VALUE_SCALE = 0.02  # of the range of returns


class TD3(Learner):
    """The critics, and the optimisers of those and of the editor. The critics also read `hints` numbers of each row."""

    def __init__(self, actor: Edited, settings: OffPolicySettings, hints: int = 0) -> None:
        super().__init__(settings)
        editor = actor.editor
        sizes = Sizes(actor.sizes.features, actor.sizes.numbers + hints)
        self.critics = Ensemble(settings.critics, sizes, actor.space.size, 1)
        self._hints = hints
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.optimizers = {
            "editor": torch.optim.Adam(editor.network.parameters(), settings.learning_rate, fused=True),
            "critics": torch.optim.Adam(self.critics.parameters(), settings.critic_learning_rate, fused=True),
        }

    def update(self, editor: Editor, rows: Rows, count: int, rng: np.random.Generator) -> dict[str, float]:
        """Take `count` steps of the critics, and return metrics. Nothing but `rng` is random, so ranks agree."""
        settings = self._settings
        situations = editor.scaler(rows.situations)
        hints = rows.hints[:, : self._hints]
        returns = returns_over(rows, settings.return_steps, settings.gamma)
        low, high = return_range(rows, settings.gamma)
        good = (rows.succeeds | rows.guided).nonzero()[:, 0]
        generator = generator_from(rng)
        errors = []
        for step in range(count):
            batch = self._draw(len(rows), good, generator)
            with torch.no_grad():
                successors = returns.successors[batch]
                following = self._value(editor, situations[successors], hints[successors], generator)
                targets = returns.rewards[batch] + returns.discounts[batch] * following.clamp(low, high)
            seen = editor.scaler.blurred(situations[batch], generator)
            values = self.critics(torch.cat([seen, hints[batch]], 1), rows.edits[batch, None])[:, :, 0, 0]  # [E, B]
            error = (values - targets).square().mean()
            self._step("critics", error)
            errors.append(error.item())
            check_bounded(values, high - low)

            if step % _EDITOR_EVERY == _EDITOR_EVERY - 1:
                loss = self._editor_loss(editor, seen, hints[batch], rows.edits[batch], rows.guided[batch], high - low)
                self._step("editor", loss + self._pull(editor))
                follow(self.targets, self.critics)
        with torch.no_grad():
            size = editor(situations[batch]).square().mean().sqrt()
        return {"critic_loss": float(np.mean(errors)), "q": values.mean().item(), "edit_size": size.item()}

    def _pull(self, editor: Editor) -> Tensor | float:
        """Return a further loss on the editor."""
        return 0.0

    def _value(self, editor: Editor, situations: Tensor, hints: Tensor, generator: torch.Generator) -> Tensor:
        """The critics are averaged. With rewards this rare, their minimum would keep every value near zero."""
        edits = editor(situations)
        noise = (_SMOOTHING * torch.randn(edits.shape, generator=generator)).clamp(-_MAX_SMOOTHING, _MAX_SMOOTHING)
        return self.targets(torch.cat([situations, hints], 1), (edits + noise).clamp(-1, 1)[:, None]).mean(0)[:, 0, 0]

    def _editor_loss(
        self, editor: Editor, situations: Tensor, hints: Tensor, taken: Tensor, guided: Tensor, span: float
    ) -> Tensor:
        edits = editor(situations)
        values = self.critics(torch.cat([situations, hints], 1), edits[:, None]).mean(0)[:, 0, 0]
        # Values grow a hundredfold as the policy improves. The other two terms should keep their share.
        gain = values.mean() / (values.detach().abs().mean() + _MIN_VALUE_SCALE * (span or 1))
        size = edits.square().sum(1).mean()
        distance = ((edits - taken.clamp(-1, 1)).square().sum(1) * guided).sum() / guided.sum().clamp(min=1)
        return self._settings.edit_penalty * size + self._settings.guidance * distance - gain
