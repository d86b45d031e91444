"""Models on disk: one safetensors file each, so that a save is a single atomic rename.

The file's metadata holds a JSON header, with the format's version, and a checksum of header and tensors.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl._support.files import atomic

PIECE_BYTES = 2**26  # the most of a tensor that is brought to the host at a time
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write(path: Path, header: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write tensors from any device, piece by piece. They may share memory.

    safetensors' own writers need every tensor on the host at once, so the layout is written here: the length of a
    table, the table as JSON, and then each tensor's bytes.
    """
    for name, tensor in tensors.items():
        check_storable(name, tensor)
    text = json.dumps(header)
    table = _table(tensors)
    digest = hashlib.sha256(text.encode())
    data_start = len(_preamble(table, text, digest.hexdigest()))  # any checksum is as long as the final one
    with atomic(path) as scratch, scratch.open("wb") as file:
        for name in sorted(tensors):
            digest.update(_label(name, tensors[name]))
            file.seek(data_start + table[name]["data_offsets"][0])
            for piece in _pieces(tensors[name]):
                digest.update(piece)
                file.write(piece)
        file.seek(0)
        file.write(_preamble(table, text, digest.hexdigest()))


def read(
    path: Path, kind: str, newest: int, makers: str, mapped: bool = False
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a file's header and tensors. The header must have the key `kind`, and a format up to `newest`.

    `makers` names the commands that write such a file. `mapped` tensors stay in the file, and take no memory until
    they are copied.
    """
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise _damaged(path, error) from None
    if "vla_rl" not in metadata:
        raise UserError(f"{path} was not written by vla-rl. Give a checkpoint from {makers}.")
    if metadata.get("sha256") != checksum(metadata["vla_rl"], tensors):
        raise _damaged(path, "its checksum differs")
    header = _parse_header(metadata["vla_rl"], path)
    if kind not in header:
        raise UserError(f"{path} holds no {kind} model. Give a checkpoint from {makers}.")
    if header["format"] > newest:
        raise UserError(f"{path} has format {header['format']}, and this vla-rl reads up to {newest}. Upgrade vla-rl.")
    if header.get("partial"):
        say(f"Warning: {path} is partly trained: its run was stopped after {header['partial']}. resume=true goes on.")
    if not mapped:
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    return header, tensors


def checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of a header's text, and of each tensor's name, type, shape and bytes."""
    digest = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        digest.update(_label(name, tensors[name]))
        for piece in _pieces(tensors[name]):
            digest.update(piece)
    return digest.hexdigest()


def check_storable(name: str, tensor: Tensor) -> None:
    """Refuse a tensor that safetensors has no layout for."""
    if tensor.dtype not in _DTYPE_NAMES or tensor.layout != torch.strided:
        raise UserError(f"A checkpoint cannot hold `{name}`. Make it a dense tensor of one of torch's usual types.")


def locate(source: str, file: str, makers: str) -> Path:
    """Return `file` from a checkpoint's folder or file, the folder of the run that made it, or a hub id."""
    found = find_local(source, file)
    if found:
        return found
    if not is_hub_id(source):
        raise UserError(f"There is no checkpoint at {source}. Give a folder that {makers} wrote.")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, file))
    except Exception as error:  # the hub client's errors share no base class
        raise UserError(
            f"{source} is no folder here, and the hub did not serve its {file} ({type(error).__name__})."
        ) from None


def find_local(source: str, file: str) -> Path | None:
    """Return `source` if it is a file, or else `file` in that folder or in its checkpoint/, or else None."""
    path = Path(source).expanduser()
    for candidate in (path, path / file, path / "checkpoint" / file):
        if candidate.is_file():
            return candidate
    return None


def is_hub_id(name: str) -> bool:
    """Return whether `name` has the form OWNER/NAME, where OWNER is no folder here."""
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None and not Path(name).parent.exists()


def _table(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Wider types come first, so that every tensor is aligned when the file is mapped."""
    table = {}
    start = 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].element_size(), name)):
        tensor = tensors[name]
        end = start + tensor.numel() * tensor.element_size()
        table[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
        start = end
    return table


def _preamble(table: dict[str, Any], header: str, sha256: str) -> bytes:
    text = json.dumps({"__metadata__": {"vla_rl": header, "sha256": sha256}, **table}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _label(name: str, tensor: Tensor) -> bytes:
    return f"{name}{tensor.dtype}{list(tensor.shape)}".encode()


def _pieces(tensor: Tensor) -> Iterator[memoryview]:
    """Yield a tensor's bytes. Those of a contiguous tensor on the host are not copied."""
    values = tensor.detach().contiguous().view(-1)
    length = PIECE_BYTES // values.element_size()
    for start in range(0, len(values), length):
        piece = values[start : start + length].cpu()
        yield piece.as_strided(piece.shape, (1,)).view(torch.uint8).numpy().data  # one element may have any stride


def _parse_header(text: str, path: Path) -> dict[str, Any]:
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or not isinstance(header.get("format"), int):
        raise _damaged(path, "its header has no format")
    return header


def _damaged(path: Path, cause: object) -> UserError:
    return UserError(f"The checkpoint {path} is damaged or incomplete ({cause}). Copy it again, or use another.")
