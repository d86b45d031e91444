"""What differs between lerobot's checkpoint folders and openpi's. Importing this needs no lerobot."""

import abc
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from vla_rl._support.errors import UserError
from vla_rl.policies._embodiment import Embodiment
from vla_rl.policies._lerobot.libero import Statistics
from vla_rl.policies._source import Source

MODEL_NAMES = {"smolvla": "SmolVLA", "pi0": "pi0", "pi05": "pi0.5"}  # by lerobot's `type`


class Kind(NamedTuple):
    """What a checkpoint is."""

    model: str  # a key of MODEL_NAMES
    is_openpi: bool


def identify(source: Source) -> Kind | None:
    """Return what the checkpoint is, or None if it is not of this family."""
    config = source.config()
    if "type" in config:
        is_known = config["type"] in list(MODEL_NAMES)  # a list, since the file's value may not be hashable
        return Kind(config["type"], is_openpi=False) if is_known else None
    if "model_type" in config:
        return None
    names = source.shapes()  # openpi records the model's kind nowhere but in its tensors
    if not any(name.startswith("paligemma_with_expert.") for name in names):
        return None
    return Kind("pi05" if "time_mlp_in.weight" in names else "pi0", is_openpi=True)


class Prompt(NamedTuple):
    """What the model reads beside the images."""

    state: np.ndarray  # float32 [B, size], scaled
    tokens: np.ndarray  # [B, max length], padded on the right
    mask: np.ndarray  # the same, and False for padding


class Processors(abc.ABC):
    """A checkpoint's conventions for frames, state, text and actions."""

    statistics: Statistics
    renamed: Mapping[str, str]  # from the training data's features to the model's

    @abc.abstractmethod
    def load_tokenizer(self, name: str | None, backbone: str | None, vocabulary: int) -> Any:
        """Load and return the tokenizer, which `prompt` needs. `name` and `backbone` are the user's settings."""

    @abc.abstractmethod
    def images(self, frames: Mapping[str, Tensor]) -> Tensor:
        """Return float32 [B, cameras, 3, h, w], for each feature's uint8 frames [B, 3, h, w], on their device."""

    @abc.abstractmethod
    def prompt(self, state: np.ndarray, instructions: list[str]) -> Prompt:
        """Return the scaled state and the tokens."""

    @abc.abstractmethod
    def scale(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Return actions [B, H, A] in the model's units. `state` is the prompt's."""

    @abc.abstractmethod
    def unscale(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Return actions [B, count, H, A] in the environment's units. `state` is the prompt's."""

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return the conventions as JSON, for people."""


class Layout(abc.ABC):
    """A checkpoint's files."""

    config: Any  # lerobot's config object for the model
    ignored_tensors: tuple[str, ...] = ()  # the beginnings of names that are no part of the policy

    @abc.abstractmethod
    def read_processors(self) -> Processors:
        """Return its conventions."""

    def processors_for(self, robot: Embodiment) -> Processors:
        """Return its conventions, with another robot's statistics."""
        raise UserError("This layout is read with LIBERO's conventions only. Start from lerobot's copy of the model.")

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return the settings that only this layout takes, as it resolved them."""

    @abc.abstractmethod
    def export(self, folder: Path, replaced: Mapping[str, Tensor], horizon: int, flow_steps: int) -> None:
        """Fill `folder` with a copy of the checkpoint, in which these tensors are replaced."""
