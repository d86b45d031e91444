"""A policy's checkpoint: how to rebuild it, its weights, and what it was trained on.

A run's latest checkpoint also holds the trainer's state, under the prefix "trainer.".
"""

import os
from pathlib import Path
from typing import Any

from torch import Tensor

from vla_rl import _weights
from vla_rl._weights import resolve_device
from vla_rl.policies import Mini
from vla_rl.types import ActionSpec

__all__ = ["load_policy", "save_policy"]

FORMAT = 1
FILE = "policy.safetensors"
_MAKERS = "`vla-rl sft` or `vla-rl train`"


def save_policy(policy: Mini, folder: str | os.PathLike) -> None:
    """Write `folder`/policy.safetensors, replacing one that is there."""
    write(policy, Path(folder), {}, None)


def load_policy(source: str | os.PathLike, device: str = "cpu") -> Mini:
    """From a checkpoint's folder or file, the folder of the run that made it, or a hub id."""
    return read(_weights.locate(str(source), FILE, _MAKERS))[0].to(resolve_device(device))


def write(policy: Mini, folder: Path, trainer_tensors: dict[str, Tensor], trainer_state: dict[str, Any] | None) -> None:
    tensors = policy.state_dict() | {f"trainer.{name}": tensor for name, tensor in trainer_tensors.items()}
    header = {"format": FORMAT, "policy": "mini", "config": policy._config, "trained_on": policy.trained_on}
    _weights.write(folder / FILE, header | {"trainer": trainer_state}, tensors)


def read(path: Path) -> tuple[Mini, dict[str, Tensor], dict[str, Any] | None]:
    """The policy, and the trainer's tensors and state."""
    header, tensors = _weights.read(path, "policy", FORMAT, _MAKERS)
    trainer = {
        name.removeprefix("trainer."): tensors.pop(name) for name in list(tensors) if name.startswith("trainer.")
    }
    policy = build(header["config"], tensors["text_vectors"])
    policy.load_state_dict(tensors)
    policy.trained_on = header["trained_on"]
    return policy, trainer, header["trainer"]


def build(config: dict[str, Any], text_vectors: Tensor) -> Mini:
    """A policy of the stored shape, ready for its weights."""
    config = config | {"action_spec": ActionSpec.from_json(config["action_spec"])}
    return Mini(**config, _text_vectors=text_vectors)
