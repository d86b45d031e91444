"""The policy that a run began with, for the KL penalty."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class ReferenceWeights:
    """A copy of the trained weights alone. The policy borrows them to score, so there is no second model."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters = list(parameters)
        self.weights: list[Tensor] = [parameter.detach().clone() for parameter in self._parameters]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Within the block, the policy is the one that the run began with."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for parameter, kept in zip(self._parameters, self.weights, strict=True):
            present = parameter.clone()
            parameter.copy_(kept)
            kept.copy_(present)
