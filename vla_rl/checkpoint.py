"""Save and load policies: vla-rl's own checkpoints, and published ones.

A checkpoint says how to rebuild a policy, and holds its weights; of a pretrained one, only those that training changed.
A run's latest checkpoint also holds the trainer's state, under the prefix "trainer.".
"""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vla_rl._distributed import collective, sharding
from vla_rl._nn import storage
from vla_rl._nn.storage import resolve_device
from vla_rl._support import ranks
from vla_rl._support.errors import UserError
from vla_rl._support.files import atomic
from vla_rl.policies import FAMILIES, BasePolicy, Mini, Pretrained, Source, check_tensors, open_pretrained, recognise
from vla_rl.types import ActionSpec

__all__ = ["export_policy", "load_policy", "save_policy"]

FORMAT = 1
FILE = "policy.safetensors"
_MAKERS = "`vla-rl sft` or `vla-rl train`"
TRAINER = "trainer."


def load_policy(source: str | os.PathLike, device: str = "cpu", **settings: Any) -> BasePolicy:
    """From a checkpoint's folder or file, the folder of the run that made it, or a hub id.

    docs/policies.md lists each family's `settings`. A trained checkpoint remembers its own.
    """
    target, found = resolve_device(device), _find(str(source))
    if isinstance(found, Source):
        return open_pretrained(recognise(found), found, target, settings)
    header, tensors = read(found)
    if header["policy"] != "mini":
        policy: BasePolicy = _reopen(header, tensors, target, settings)
    elif settings:
        raise UserError(f"A mini checkpoint takes no settings. Leave out policy.{min(settings)}.")
    else:
        policy = build(header["config"], tensors["text_vectors"].clone()).to(target)
        check_tensors(
            tensors.shapes(), {name: tuple(own.shape) for name, own in policy.stored_tensors().items()}, str(found)
        )
    restore(policy, tensors)
    policy.trained_on = header["trained_on"]
    return policy


def save_policy(policy: BasePolicy, folder: str | os.PathLike) -> None:
    """Write `folder`/policy.safetensors, replacing one that is there."""
    write(policy, Path(folder), {}, None)


def export_policy(policy: BasePolicy, folder: str | os.PathLike) -> None:
    """Write a published policy into a new folder, in the layout that it came in, with what it has learned."""
    if not isinstance(policy, Pretrained):
        raise UserError("Only a published policy has another layout. Share this checkpoint's folder as it is.")
    if Path(folder).exists():
        raise UserError(f"{folder} exists, and nothing is ever overwritten. Give a new folder.")
    with atomic(Path(folder)) as scratch:
        scratch.mkdir()
        policy._export(scratch, policy._merged())


class Stored(Mapping[str, Tensor]):
    """A checkpoint's tensors, left in their files. Each is put together from the ranks' shards when it is asked for."""

    def __init__(self, parts: dict[str, list[Tensor]]) -> None:
        self._parts = parts

    def __getitem__(self, name: str) -> Tensor:
        return torch.cat(parts) if len(parts := self._parts[name]) > 1 else parts[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def under(self, prefix: str) -> "Stored":
        return Stored({name[len(prefix) :]: parts for name, parts in self._parts.items() if name.startswith(prefix)})

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the policy's own."""
        return {
            name: (sum(map(len, parts)), *parts[0].shape[1:]) if len(parts) > 1 else tuple(parts[0].shape)
            for name, parts in self._parts.items()
            if not name.startswith(TRAINER)
        }


def write(
    policy: BasePolicy, folder: Path, trainer_tensors: Mapping[str, Tensor], trainer_state: dict[str, Any] | None
) -> None:
    """Every rank calls this. Shards are written first, so the one rename that points to them is still atomic."""
    tensors: dict[str, Any] = policy.stored_tensors() | {
        TRAINER + name: tensor for name, tensor in trainer_tensors.items()
    }
    header = {"format": FORMAT, "policy": policy.family, "config": policy.config, "trained_on": policy.trained_on}
    shards = collective.gather(f"shards-{uuid.uuid4().hex[:8]}")[0]
    if own := {name: tensors.pop(name).to_local() for name in list(tensors) if sharding.is_shard(tensors[name])}:
        header["shards"] = names = [f"{shards}/{rank}.safetensors" for rank in range(ranks.size())]
        storage.write(folder / names[ranks.rank()], {"format": FORMAT, "shard": ranks.rank()}, own)
        collective.gather()
    if ranks.leads():
        if isinstance(policy, Pretrained):
            header["base_fingerprint"] = policy._source.fingerprint
        storage.write(folder / FILE, header | {"trainer": trainer_state}, tensors)
        for earlier in set(folder.glob("shards-*")) - {folder / shards}:
            shutil.rmtree(earlier, ignore_errors=True)
    collective.gather()


def read(path: Path) -> tuple[dict[str, Any], Stored]:
    header, tensors = storage.read(path, "policy", FORMAT, _MAKERS, mapped=True)
    parts = {name: [tensor] for name, tensor in tensors.items()}
    for file in header.get("shards", ()):
        for name, tensor in storage.read(path.parent / file, "shard", FORMAT, _MAKERS, mapped=True)[1].items():
            parts.setdefault(name, []).append(tensor)
    return header, Stored(parts)


@torch.no_grad()
def restore(policy: BasePolicy, tensors: Stored) -> None:
    own = policy.stored_tensors()
    for name in tensors.shapes():
        own[name].copy_(sharding.place(tensors[name], own[name]))


def build(config: dict[str, Any], text_vectors: Tensor) -> Mini:
    """A `mini` of the stored shape, ready for its weights."""
    config = config | {"action_spec": ActionSpec.from_json(config["action_spec"])}
    return Mini(**config, _text_vectors=text_vectors)


def find_vlm(name: str) -> Source | None:
    """None if it is a policy already."""
    found = _find(name)
    config = found.json("config.json") if isinstance(found, Source) and "config.json" in found.files else None
    if config is None or any(family.recognises(config) for family in FAMILIES.values()):
        return None
    assert isinstance(found, Source)
    return found


def _find(name: str) -> Path | Source:
    """A checkpoint of ours, or else a published one."""
    path = Path(name).expanduser()
    for candidate in (path, path / FILE, path / "checkpoint" / FILE):
        if candidate.is_file():
            return candidate
    source = Source(str(path / "checkpoint") if (path / "checkpoint" / "config.json").is_file() else name)
    if FILE not in source.files:
        return source
    for shard in (file for file in source.files if file.startswith("shards-")):
        source.path(shard)
    return source.path(FILE)


def _reopen(header: dict[str, Any], tensors: Stored, device: torch.device, changes: dict[str, Any]) -> Pretrained:
    config, changes = header["config"], dict(changes)
    base = changes.pop("base", None)
    try:
        source = Source(base) if base else Source(config["base"], config["revision"])
    except UserError as error:
        raise UserError(
            f"{error} It is what this policy was trained from: say where it is with policy.base=."
        ) from None
    if device.type != "meta" and source.fingerprint != header["base_fingerprint"]:
        raise UserError(f"{source.name} is not what this policy was trained from. Give that as policy.base=.")
    policy = open_pretrained(FAMILIES[header["policy"]], source, device, config["settings"] | changes)
    policy._expect(tensors.shapes())
    return policy
