"""Models on disk: one safetensors file each, so that a save is a single atomic rename.

The file's metadata holds a JSON header, with the format's version, and a checksum of header and tensors.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from vla_rl._support import ranks
from vla_rl._support.errors import UserError
from vla_rl._support.files import atomic


def write(path: Path, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    text = json.dumps(header)
    with atomic(path) as scratch:
        scratch.write_bytes(save(tensors, {"vla_rl": text, "sha256": _digest(text, tensors)}))


def read(
    path: Path, kind: str, newest: int, makers: str, mapped: bool = False
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header must have the key `kind`. `makers` names the commands that write such a file.

    `mapped` tensors stay in the file, and take no memory until they are copied.
    """
    damaged = f"The checkpoint {path} is damaged or incomplete ({{}}). Copy it again, or use another."
    try:
        with safe_open(path, "pt") as file:
            metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise UserError(damaged.replace("{}", str(error))) from None
    if "vla_rl" not in metadata:
        raise UserError(f"{path} was not written by vla-rl. Give a checkpoint from {makers}.")
    if metadata.get("sha256") != _digest(metadata["vla_rl"], tensors):
        raise UserError(damaged.replace("{}", "its checksum differs"))
    header = json.loads(metadata["vla_rl"])
    if kind not in header:
        raise UserError(f"{path} holds no {kind} model. Give a checkpoint from {makers}.")
    if header["format"] > newest:
        raise UserError(f"{path} has format {header['format']}, and this vla-rl reads up to {newest}. Upgrade vla-rl.")
    return header, tensors if mapped else {name: tensor.clone() for name, tensor in tensors.items()}


def locate(source: str, file: str, makers: str) -> Path:
    """From a checkpoint's folder or file, the folder of the run that made it, or a hub id."""
    path = Path(source).expanduser()
    for candidate in (path, path / file, path / "checkpoint" / file):
        if candidate.is_file():
            return candidate
    if is_hub_id(source):
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(source, file))
        except Exception as error:  # the hub client's errors share no base class
            raise UserError(
                f"{source} is no folder here, and the hub did not serve its {file} ({type(error).__name__})."
            ) from None
    raise UserError(f"There is no checkpoint at {source}. Give a folder that {makers} wrote.")


def is_hub_id(name: str) -> bool:
    """Return whether `name` has the form OWNER/NAME, where OWNER is no folder here."""
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None and not Path(name).parent.exists()


def resolve_device(name: str | torch.device, allow_meta: bool = False) -> torch.device:
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
        if device == torch.device("cuda") and ranks.size() > 1:
            torch.cuda.set_device(device := torch.device("cuda", ranks.local_rank()))
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError):
        raise UserError(f"The device {name!r} is not available. Use device=cpu, or see `vla-rl doctor`.") from None
    return device


def _digest(header: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        digest.update(f"{name}{tensors[name].dtype}{list(tensors[name].shape)}".encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
