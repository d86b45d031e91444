"""What every built-in policy shares. A family supplies four steps, and gets the `Policy` protocol.

Shapes: B rows, H actions in a chunk, A numbers in an action, K random choices along a chunk, F features.
"""

import abc
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._support.errors import UserError
from vla_rl.types import ActionSpec, Observation, Sample, Score, on_host

Inputs = dict[str, Any]  # arrays or tensors [B, ...], of shapes that are the same in every batch


class Draw(NamedTuple):
    """`count` chunks for each row."""

    actions: np.ndarray  # [B, count, H, A], in the environment's units
    choice: Tensor  # [B, count, ...]: what was random
    log_prob: Tensor | None = None  # [B, K, A]; needed only for a single draw that is not greedy
    features: Tensor | None = None  # [B, F], if the pass gave them at no cost; the trace keeps them
    inputs: Inputs | None = None  # what the trace keeps in place of the inputs, if a frozen part has been run on them


class BasePolicy(nn.Module, abc.ABC):
    """A family implements `prepare_inputs`, `draw_chunks`, `_score` and `_imitation_loss`."""

    family: ClassVar[str]
    action_spec: ActionSpec
    cameras: tuple[str, ...]
    image_size: int  # of the frames that it wants
    horizon: int  # actions that run for each decision
    config: dict[str, Any]  # the JSON from which a checkpoint is rebuilt

    def __init__(self) -> None:
        super().__init__()
        self.temperature = 1.0
        self.framing: dict[str, Any] | None = None  # how a camera's frame becomes its input
        self.trained_on: dict[str, Any] = {}  # the environment's tasks, shift and perturb

    @torch.no_grad()
    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Choose a chunk of actions for each row: the likeliest if `greedy`, and otherwise a random draw."""
        with self._acting():
            inputs = self._trace(self.prepare_inputs(obs))
            draw = self.draw_chunks(inputs, obs.keys, 1, greedy)
        actions = draw.actions[:, 0]
        if greedy or draw.log_prob is None:
            return Sample(actions)
        inputs = draw.inputs or inputs
        trace = {name: on_host(values) for name, values in inputs.items()}
        trace["choice"] = on_host(draw.choice[:, 0])
        if draw.features is not None:
            trace["features"] = on_host(draw.features.float())
        return Sample(actions, trace, on_host(draw.log_prob.float()))

    @torch.no_grad()
    def candidates(self, obs: Observation, count: int) -> np.ndarray:
        """Return chunks [B, count, H, A], from one pass of the backbone. The first is the one that `sample` draws."""
        with self._acting():
            return self.draw_chunks(self.prepare_inputs(obs), obs.keys, count, False).actions

    def score(self, trace: dict[str, np.ndarray]) -> Score:
        """Return the log-probability and entropy, under the present weights, of the draws in these rows of traces."""
        with self.precision():
            score = self._score(trace, self.on_device(trace["choice"]))
        return Score(score.log_prob.clone(), score.entropy.clone())  # FSDP's hooks can be lost on a view

    def imitation_loss(self, obs: Observation, actions: np.ndarray) -> Tensor:
        """Return the loss [B, H, A] on demonstrated chunks of that shape, in the environment's units."""
        with torch.no_grad(), self.precision():
            inputs = self.prepare_inputs(obs)
        return self.loss_on_inputs(inputs, actions)

    def loss_on_inputs(self, inputs: Inputs, actions: np.ndarray, during_rl: bool = False) -> Tensor:
        """Return `imitation_loss` from prepared inputs. `during_rl` confines it to the weights that RL trains."""
        with self.precision():
            return self._imitation_loss(inputs, actions, during_rl).float()

    def rl_parameters(self) -> Iterator[nn.Parameter]:
        """Yield the weights that RL may change."""
        return (parameter for parameter in self.parameters() if parameter.requires_grad)

    @abc.abstractmethod
    def prepare_inputs(self, obs: Observation) -> Inputs:
        """Do all the work that no trained weight takes part in. It is done once, and episodes keep the result."""

    @abc.abstractmethod
    def draw_chunks(self, inputs: Inputs, keys: np.ndarray, count: int, greedy: bool) -> Draw:
        """Draw `count` chunks for each row, with noise from that row's key."""

    @abc.abstractmethod
    def _score(self, inputs: Inputs, choice: Tensor) -> Score:
        """Score one choice [B, ...] for each row, in float32."""

    @abc.abstractmethod
    def _imitation_loss(self, inputs: Inputs, actions: np.ndarray, during_rl: bool = False) -> Tensor:
        """Return [B, H, A], for demonstrated `actions` of that shape, in the environment's units."""

    def _trace(self, inputs: Inputs) -> Inputs:
        """Do the further work that can be done once under RL, if that trains less than cloning does."""
        return inputs

    def prepare_training(self) -> None:
        """Get ready to be trained. It is called once, before any optimiser is made."""

    def precision(self) -> AbstractContextManager:
        """Return the context in which the policy computes, such as autocast."""
        return nullcontext()

    def _acting(self) -> AbstractContextManager:
        """Return the context for a pass without gradients, during which no weight changes."""
        return self.precision()

    @property
    def scores_exactly(self) -> bool:
        """Whether `sample` and `score` agree to float32's rounding."""
        return True

    @property
    def encodes_once(self) -> bool:
        """Whether cloning should keep what `prepare_inputs` gives, in place of augmenting frames."""
        return False

    def repeated_layers(self) -> list[nn.Module]:
        """Return the repeated layers. Each must be run by calling it, for FSDP and checkpointing to see that."""
        return []

    def stored_tensors(self) -> dict[str, Tensor]:
        """Return the live tensors that a checkpoint holds."""
        return self.state_dict()

    def check_tasks(self, tasks: list[str]) -> None:
        """Refuse tasks that its statistics are not for."""

    def on_device(self, array: np.ndarray | Tensor) -> Tensor:
        """Return an array as a tensor on the policy's device."""
        return torch.as_tensor(array, device=next(self.parameters()).device)

    def _check_state(self, obs: Observation, size: int) -> None:
        if obs.state.shape[1] != size:
            raise UserError(f"The policy reads a state of {size} numbers, not {obs.state.shape[1]}.")
