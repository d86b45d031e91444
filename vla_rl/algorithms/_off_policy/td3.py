"""The updates: TD3 on edits, with an ensemble of critics, and a pull towards the edits that a person chose."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._edits import Ensemble, Sizes
from vla_rl._settings.algorithms import OffPolicySettings
from vla_rl._support.errors import Diverged
from vla_rl.algorithms._off_policy.replay import Rows, return_range, returns_over
from vla_rl.policies import Editor

_GOOD_SHARE = 0.25  # of a batch is drawn from successes and takeovers, which are rare at first
_EDITOR_EVERY = 2  # critic updates
_TARGET_RATE = 0.03  # for each update of the editor
_SMOOTHING = 0.1  # noise on the edit in a target, so that the editor cannot live on a narrow peak of Q
_MAX_SMOOTHING = 0.3
_MIN_VALUE_SCALE = 0.02  # of the range of returns
_DIVERGED = 10.0  # times the range of returns


class TD3(nn.Module):
    """The critics, and the optimisers of those and of the `editor`."""

    def __init__(self, editor: Editor, sizes: Sizes, edit_size: int, settings: OffPolicySettings) -> None:
        super().__init__()
        self.critics = Ensemble(settings.critics, sizes, edit_size, 1)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.optimizers = {
            "editor": torch.optim.Adam(editor.network.parameters(), settings.learning_rate, fused=True),
            "critics": torch.optim.Adam(self.critics.parameters(), settings.critic_learning_rate, fused=True),
        }
        self._settings = settings

    def update(self, editor: Editor, rows: Rows, count: int, rng: np.random.Generator) -> dict[str, float]:
        """Take `count` steps of the critics, and return metrics. Nothing but `rng` is random, so ranks agree."""
        settings = self._settings
        situations = editor.scaler(rows.situations)
        returns = returns_over(rows, settings.return_steps, settings.gamma)
        low, high = return_range(rows, settings.gamma)
        good = (rows.succeeds | rows.guided).nonzero()[:, 0]
        generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
        errors = []
        for step in range(count):
            batch = self._draw(len(rows), good, generator)
            with torch.no_grad():
                following = self._value(editor, situations[returns.successors[batch]], generator)
                targets = returns.rewards[batch] + returns.discounts[batch] * following.clamp(low, high)
            seen = editor.scaler.blurred(situations[batch], generator)
            values = self.critics(seen, rows.edits[batch, None])[:, :, 0, 0]  # [E, B]
            error = (values - targets).square().mean()
            self._step("critics", error)
            errors.append(error.item())
            if not values.abs().max() <= _DIVERGED * (high - low):
                raise Diverged("The critic has diverged. Lower algorithm.critic_learning_rate.")

            if step % _EDITOR_EVERY == _EDITOR_EVERY - 1:
                loss = self._editor_loss(editor, seen, rows.edits[batch], rows.guided[batch], high - low)
                self._step("editor", loss)
                torch._foreach_lerp_(
                    list(self.targets.parameters()), [w.detach() for w in self.critics.parameters()], _TARGET_RATE
                )
        with torch.no_grad():
            size = editor(situations[batch]).square().mean().sqrt()
        return {"critic_loss": float(np.mean(errors)), "q": values.mean().item(), "edit_size": size.item()}

    def _draw(self, rows: int, good: Tensor, generator: torch.Generator) -> Tensor:
        size = self._settings.batch_size
        batch = torch.randint(rows, (size,), generator=generator)
        if len(good):
            share = int(_GOOD_SHARE * size)
            batch[:share] = good[torch.randint(len(good), (share,), generator=generator)]
        return batch

    def _value(self, editor: Editor, situations: Tensor, generator: torch.Generator) -> Tensor:
        """The critics are averaged. With rewards this rare, their minimum would keep every value near zero."""
        edits = editor(situations)
        noise = (_SMOOTHING * torch.randn(edits.shape, generator=generator)).clamp(-_MAX_SMOOTHING, _MAX_SMOOTHING)
        return self.targets(situations, (edits + noise).clamp(-1, 1)[:, None]).mean(0)[:, 0, 0]

    def _editor_loss(self, editor: Editor, situations: Tensor, taken: Tensor, guided: Tensor, span: float) -> Tensor:
        edits = editor(situations)
        values = self.critics(situations, edits[:, None]).mean(0)[:, 0, 0]
        # Values grow a hundredfold as the policy improves. The other two terms should keep their share.
        gain = values.mean() / (values.detach().abs().mean() + _MIN_VALUE_SCALE * span)
        size = edits.square().sum(1).mean()
        distance = ((edits - taken.clamp(-1, 1)).square().sum(1) * guided).sum() / guided.sum().clamp(min=1)
        return self._settings.edit_penalty * size + self._settings.guidance * distance - gain

    def _step(self, name: str, loss: Tensor) -> None:
        optimizer = self.optimizers[name]
        optimizer.zero_grad()
        loss.backward(inputs=optimizer.param_groups[0]["params"])
        optimizer.step()
