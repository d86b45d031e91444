"""A policy checkpoint on disk: one file with a header, and the shard files that the header lists.

A run's latest checkpoint also holds the trainer's tensors, under the prefix "trainer.". docs/formats.md has the layout.
"""

import re
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vla_rl._distributed import collective, sharding
from vla_rl._nn import storage
from vla_rl._support import ranks
from vla_rl._support.errors import UserError

FORMAT = 1  # of a built-in policy
CUSTOM_FORMAT = 2  # of a user's class, with `class` and `arguments`; or with a `framing` that must not be ignored
EDITED_FORMAT = 3  # of any of those with an editor: the header adds `editor`, and its tensors' names start with EDITOR
DESIGNED_FORMAT = 4  # of one whose editor is not a plain actor: `editor` adds `_design`
EDITOR = "editor/"
FILE = "policy.safetensors"
TRAINER = "trainer."
SHARD_FILE = re.compile(r"shards-[\w-]+/\d+\.safetensors")
FROZEN_BYTES = 2**26  # from this size, frozen weights get a file of their own
_MAKERS = "`vla-rl sft` or `vla-rl train`"


class Stored(Mapping[str, Tensor]):
    """A checkpoint's tensors, left in their files. Each is put together from the ranks' shards when it is asked for."""

    def __init__(self, parts: dict[str, list[Tensor]]) -> None:
        self._parts = parts

    def __getitem__(self, name: str) -> Tensor:
        parts = self._parts[name]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def __contains__(self, name: object) -> bool:
        return name in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def under(self, prefix: str) -> "Stored":
        """Return the tensors whose names start with `prefix`, named without it."""
        names = [name for name in self._parts if name.startswith(prefix)]
        return Stored({name.removeprefix(prefix): self._parts[name] for name in names})

    def without(self, prefix: str) -> "Stored":
        """Return the tensors whose names do not start with `prefix`."""
        return Stored({name: parts for name, parts in self._parts.items() if not name.startswith(prefix)})

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each of the policy's tensors. The trainer's are left out."""
        return {name: _joined_shape(parts) for name, parts in self._parts.items() if not name.startswith(TRAINER)}


def read(path: Path) -> tuple[dict[str, Any], Stored]:
    """Return the header and tensors of the checkpoint file at `path`, once its checksums hold."""
    header, tensors = storage.read(path, "policy", DESIGNED_FORMAT, _MAKERS, mapped=True)
    parts = {name: [tensor] for name, tensor in tensors.items()}
    for file in _shard_files(header, path):
        _, shard = storage.read(path.parent / file, "shard", FORMAT, _MAKERS, mapped=True)
        for name, tensor in shard.items():
            parts.setdefault(name, []).append(tensor)
    return header, Stored(parts)


def write_files(folder: Path, header: dict[str, Any], tensors: Mapping[str, Tensor], frozen: Collection[str]) -> None:
    """Write a checkpoint. Every rank calls this, and only the first one's header is kept.

    `frozen` names the tensors that will probably be the same at the next save. Shards are written first, so the one
    rename that points to them is still atomic.
    """
    sharded = {name: tensor for name, tensor in tensors.items() if sharding.is_shard(tensor)}
    whole = {name: tensor for name, tensor in tensors.items() if name not in sharded}
    shard_files = _write_rank_shards(folder, sharded) if sharded else []
    if ranks.leads():
        if sum(whole[name].nbytes for name in frozen) >= FROZEN_BYTES:
            shard_files.append(_write_once(folder, {name: whole.pop(name) for name in frozen}))
        if shard_files:
            header = header | {"shards": shard_files}
        storage.write(folder / FILE, header, whole)
        _remove_other_shards(folder, shard_files)
    collective.gather()


def _write_rank_shards(folder: Path, sharded: Mapping[str, Any]) -> list[str]:
    """Write this rank's part of each tensor. Return every rank's file, once all are there."""
    subfolder = collective.gather(f"shards-{uuid.uuid4().hex[:8]}")[0]
    files = [f"{subfolder}/{rank}.safetensors" for rank in range(ranks.size())]
    own = {name: tensor.to_local() for name, tensor in sharded.items()}
    storage.write(folder / files[ranks.rank()], {"format": FORMAT, "shard": ranks.rank()}, own)
    collective.gather()
    return files


def _write_once(folder: Path, tensors: Mapping[str, Tensor]) -> str:
    """Return a shard file of these tensors. It is named by their checksum, and written only if it is not there."""
    file = f"shards-frozen-{storage.checksum('', tensors)[:16]}/0.safetensors"
    if not (folder / file).is_file():
        storage.write(folder / file, {"format": FORMAT, "shard": 0}, tensors)
    return file


def _remove_other_shards(folder: Path, shard_files: list[str]) -> None:
    in_use = {(folder / file).parent for file in shard_files}
    for subfolder in set(folder.glob("shards-*")) - in_use:
        shutil.rmtree(subfolder, ignore_errors=True)


def _shard_files(header: dict[str, Any], path: Path) -> list[str]:
    """A header may point only into its own folder."""
    files = header.get("shards", [])
    if not isinstance(files, list) or not all(SHARD_FILE.fullmatch(str(file)) for file in files):
        raise UserError(f"The checkpoint {path} names files that are not its own shards. Use another.")
    return files


def _joined_shape(parts: list[Tensor]) -> tuple[int, ...]:
    if len(parts) == 1:
        return tuple(parts[0].shape)
    return (sum(len(part) for part in parts), *parts[0].shape[1:])
