"""A frozen policy, and a small network that edits each of its chunks."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._adapters.actor import actor_traits
from vla_rl._edit_space import EditSpace
from vla_rl._edits import Ensemble, Scaler, Sizes, propose
from vla_rl._support.errors import UserError
from vla_rl.types import Observation, Sample, on_host


class Editor(nn.Module):
    """From situations to edits. A new one changes nothing."""

    def __init__(self, sizes: Sizes, edit_size: int) -> None:
        super().__init__()
        self.scaler = Scaler(sizes)
        self.network = Ensemble(1, sizes, 0, edit_size)

    def forward(self, standardised: Tensor) -> Tensor:
        """Return edits [B, D], for situations [B, X] that `scaler` has standardised."""
        return self.network(standardised)[0, :, 0].tanh()


class Edited(nn.Module):
    """The actor that `algorithm=off_policy` trains: `base`'s greedy chunk, plus a bounded edit.

    It reads what `base` reads, unless it is `privileged`. When it is not greedy, noise is added to the edit.
    """

    def __init__(
        self, base: Any, sizes: Sequence[int], limits: Sequence[float] | None = None, privileged: bool = False
    ) -> None:
        super().__init__()
        self._traits = actor_traits(base)
        self.base = base
        self.sizes = Sizes(*sizes)
        self.space = EditSpace(base.action_spec, limits)
        self.editor = Editor(self.sizes, self.space.size)
        self.privileged = privileged
        self.temperature = 1.0

        self.action_spec = base.action_spec
        self.cameras = base.cameras
        self.image_size = self._traits.image_size
        self.framing = self._traits.framing.to_json() if self._traits.framing else None
        self.horizon = self._traits.horizon
        self.takes_tensors = self._traits.takes_tensors
        self.instructions = self._traits.instructions
        self.trained_on = self._traits.trained_on
        self.resolved_settings = self._traits.resolved_settings
        self.needs_simulator = privileged or self._traits.needs_simulator

    @property
    def arguments(self) -> dict[str, Any]:
        """What the constructor takes after `base`, as JSON."""
        return {"sizes": list(self.sizes), "limits": self.space.limits, "privileged": self.privileged}

    @torch.no_grad()
    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Return the edited chunks. Unless `greedy`, the trace holds each `situation` and `edit`."""
        proposal = propose(self.base, obs, self.privileged)
        if proposal.sizes != self.sizes:
            raise UserError(
                f"The editor was trained on {self.sizes.features} features and {self.sizes.numbers} other numbers, "
                f"and is given {proposal.sizes.features} and {proposal.sizes.numbers}. Run it as it was trained."
            )
        situations = torch.as_tensor(proposal.situations, device=self.editor.scaler.centre.device)
        edits = on_host(self.editor(self.editor.scaler(situations)))
        if greedy:
            return Sample(self.space.apply(proposal.chunks, edits))
        edits = np.clip(edits + self.temperature * self.space.explore(obs.keys), -1, 1)
        trace = {"situation": proposal.situations, "edit": edits}
        return Sample(self.space.apply(proposal.chunks, edits), trace)

    def rl_parameters(self) -> Iterator[nn.Parameter]:
        """Yield the editor's weights."""
        return self.editor.parameters()

    def check_tasks(self, tasks: list[str]) -> None:
        """Refuse the tasks that `base` refuses."""
        self._traits.check_tasks(tasks)
