"""Checkpoints: a folder with one safetensors file, so that a save is a single atomic rename.

The file's header holds JSON: the format version, how to rebuild the policy, and what it was trained on. A run's
latest checkpoint also holds the trainer's state, under the prefix "trainer.".
"""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from vla_rl._errors import UserError
from vla_rl._files import atomic
from vla_rl.policies import Mini
from vla_rl.types import ActionSpec

__all__ = ["load_policy", "save_policy"]

FORMAT = 1
FILE = "policy.safetensors"


def save_policy(policy: Mini, folder: str | os.PathLike) -> None:
    """Write `folder`/policy.safetensors, replacing one that is there."""
    write(policy, Path(folder), {}, None)


def load_policy(source: str | os.PathLike, device: str = "cpu") -> Mini:
    """From a checkpoint's folder or file, the folder of the run that made it, or a hub id."""
    return read(_locate(str(source)))[0].to(resolve_device(device))


def write(policy: Mini, folder: Path, trainer_tensors: dict[str, Tensor], trainer_state: dict[str, Any] | None) -> None:
    tensors = policy.state_dict() | {f"trainer.{name}": tensor for name, tensor in trainer_tensors.items()}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = {"format": FORMAT, "policy": "mini", "config": policy._config, "trained_on": policy.trained_on}
    text = json.dumps(header | {"trainer": trainer_state})
    with atomic(folder / FILE) as scratch:
        scratch.write_bytes(save(tensors, {"vla_rl": text, "sha256": _digest(text, tensors)}))


def read(path: Path) -> tuple[Mini, dict[str, Tensor], dict[str, Any] | None]:
    """The policy, and the trainer's tensors and state."""
    damaged = f"The checkpoint {path} is damaged or incomplete ({{}}). Copy it again, or use another."
    try:
        with safe_open(path, "pt") as file:
            metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise UserError(damaged.replace("{}", str(error))) from None
    if "vla_rl" not in metadata:
        raise UserError(f"{path} was not written by vla-rl. Give a checkpoint from `vla-rl sft` or `vla-rl train`.")
    if metadata.get("sha256") != _digest(metadata["vla_rl"], tensors):
        raise UserError(damaged.replace("{}", "its checksum differs"))
    header = json.loads(metadata["vla_rl"])
    if header["format"] > FORMAT:
        raise UserError(f"{path} has format {header['format']}, and this vla-rl reads up to {FORMAT}. Upgrade vla-rl.")
    trainer = {
        name.removeprefix("trainer."): tensors.pop(name) for name in list(tensors) if name.startswith("trainer.")
    }
    config = header["config"] | {"action_spec": ActionSpec.from_json(header["config"]["action_spec"])}
    policy = Mini(**config, _text_vectors=tensors["text_vectors"])
    policy.load_state_dict(tensors)
    policy.trained_on = header["trained_on"]
    return policy, trainer, header["trainer"]


def _digest(header: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        digest.update(f"{name}{tensors[name].dtype}{list(tensors[name].shape)}".encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _locate(source: str) -> Path:
    path = Path(source).expanduser()
    for candidate in (path, path / FILE, path / "checkpoint" / FILE):
        if candidate.is_file():
            return candidate
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not path.parent.exists():
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(source, FILE))
        except Exception as error:  # the hub client's errors share no base class
            raise UserError(
                f"{source} is no folder here, and the hub did not serve its {FILE} ({type(error).__name__})."
            ) from None
    raise UserError(f"There is no checkpoint at {source}. Give a folder that `vla-rl sft` or `vla-rl train` wrote.")


def resolve_device(name: str) -> torch.device:
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, TypeError):
        raise UserError(f"The device {name!r} is not available. Use device=cpu, or see `vla-rl doctor`.") from None
    return device
