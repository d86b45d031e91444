"""A frozen policy, and a small network that edits each of its chunks."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from vla_rl._adapters.actor import actor_traits
from vla_rl._edit_space import EditSpace
from vla_rl._edits import Sizes, propose
from vla_rl._support.errors import UserError
from vla_rl.policies._editors import EDITORS
from vla_rl.types import Observation, Sample, on_host


class Edited(nn.Module):
    """The actor that `algorithm=off_policy` trains: `base`'s greedy chunk, plus a bounded edit.

    It reads what `base` reads, unless it is `privileged`. When it is not greedy, noise is added to the edit.
    """

    def __init__(
        self,
        base: Any,
        sizes: Sequence[int],
        limits: Sequence[float] | None = None,
        privileged: bool = False,
        *,
        _design: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._traits = actor_traits(base)
        self.base = base
        self.sizes = Sizes(*sizes)
        self.design = _design or {}  # the editor's `kind`, the `parts` of a chunk that it edits apart, and its own keys
        options = dict(self.design)
        self.space = EditSpace(base.action_spec, limits, options.pop("parts", 1))
        self.editor = EDITORS[options.pop("kind", "actor")](self.sizes, self.space.size, **options)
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
        arguments = {"sizes": list(self.sizes), "limits": self.space.limits, "privileged": self.privileged}
        return arguments | {"_design": self.design} if self.design else arguments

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
        edits = on_host(self.editor.choose(self.editor.scaler(situations)))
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
