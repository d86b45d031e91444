"""What every built-in policy shares. A family supplies four steps, and gets the `Policy` protocol."""

import abc
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._support.errors import UserError
from vla_rl.types import ActionSpec, Observation, Sample, Score, on_host

Inputs = dict[str, np.ndarray]  # [B, ...] each, of shapes that are the same in every batch


class Draw(NamedTuple):
    actions: np.ndarray  # [B, count, H, A], in the environment's units
    choice: Tensor  # [B, count, ...]: what was random
    log_prob: Tensor | None = None  # [B, K, A]; needed only for a single draw that is not greedy


class BasePolicy(nn.Module, abc.ABC):
    family: ClassVar[str]
    action_spec: ActionSpec
    cameras: tuple[str, ...]
    image_size: int  # of the frames that it wants
    horizon: int  # actions that run for each decision
    config: dict[str, Any]  # the JSON from which a checkpoint is rebuilt

    def __init__(self) -> None:
        super().__init__()
        self.temperature = 1.0
        self.trained_on: dict[str, Any] = {}  # the environment's tasks, shift and perturb

    @torch.no_grad()
    def sample(self, obs: Observation, greedy: bool) -> Sample:
        with self.precision():
            inputs = self._trace(self.prepare_inputs(obs))
            actions, choice, log_prob = self.draw_chunks(inputs, obs.keys, 1, greedy)
        if greedy or log_prob is None:
            return Sample(actions[:, 0])
        trace = {name: on_host(values) for name, values in (inputs | {"choice": choice[:, 0]}).items()}
        return Sample(actions[:, 0], trace, on_host(log_prob.float()))

    @torch.no_grad()
    def candidates(self, obs: Observation, count: int) -> np.ndarray:
        """[B, count, H, A], from one pass of the backbone. The first is the chunk that `sample` draws."""
        with self.precision():
            return self.draw_chunks(self.prepare_inputs(obs), obs.keys, count, False).actions

    def score(self, trace: dict[str, np.ndarray]) -> Score:
        with self.precision():
            score = self._score(trace, self.on_device(trace["choice"]))
        return Score(score.log_prob.clone(), score.entropy.clone())  # FSDP's hooks can be lost on a view

    def loss_on_inputs(self, inputs: Inputs, actions: np.ndarray, during_rl: bool = False) -> Tensor:
        with self.precision():
            return self._imitation_loss(inputs, actions, during_rl).float()

    def rl_parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for parameter in self.parameters() if parameter.requires_grad)

    @abc.abstractmethod
    def prepare_inputs(self, obs: Observation) -> Inputs:
        """All the work that no trained weight takes part in. It is done once, and episodes keep the result."""

    @abc.abstractmethod
    def draw_chunks(self, inputs: Inputs, keys: np.ndarray, count: int, greedy: bool) -> Draw: ...

    @abc.abstractmethod
    def _score(self, inputs: Inputs, choice: Tensor) -> Score:
        """In float32, for one choice [B, ...] a row."""

    @abc.abstractmethod
    def _imitation_loss(self, inputs: Inputs, actions: np.ndarray, during_rl: bool = False) -> Tensor:
        """[B, H, A], for demonstrated `actions` of that shape, in the environment's units."""

    def _trace(self, inputs: Inputs) -> Inputs:
        """The further work that can be done once under RL, if that trains less than cloning does."""
        return inputs

    def prepare_training(self) -> None:
        """Get ready to be trained."""

    def precision(self) -> AbstractContextManager:
        return nullcontext()

    @property
    def scores_exactly(self) -> bool:
        """Whether `sample` and `score` agree to float32's rounding."""
        return True

    @property
    def encodes_once(self) -> bool:
        """Whether cloning should keep what `prepare_inputs` gives, in place of augmenting frames."""
        return False

    def repeated_layers(self) -> list[nn.Module]:
        """The repeated layers. Each must be run by calling it, for FSDP and gradient checkpointing to see that."""
        return []

    def stored_tensors(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds."""
        return self.state_dict()

    def check_tasks(self, tasks: list[str]) -> None:
        """Refuse tasks that its statistics are not for."""

    def _check_state(self, obs: Observation, size: int) -> None:
        if obs.state.shape[1] != size:
            raise UserError(f"The policy reads a state of {size} numbers, not {obs.state.shape[1]}.")

    def on_device(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=next(self.parameters()).device)
