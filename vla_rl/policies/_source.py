"""Someone else's checkpoint, in a folder or on the hub. Only the files that are asked for are fetched."""

import functools
import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vla_rl._support.errors import UserError
from vla_rl._support.files import read_json

Shapes = Mapping[str, tuple[int, ...] | None]  # None: only the index is here, and it gives no shapes
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_AGAIN = "Download the checkpoint again."


class Source:
    def __init__(self, name: str, revision: str | None = None) -> None:
        folder = Path(name).expanduser()
        self.name, self.revision = name, revision  # a hub id's commit
        self._folder = folder.absolute() if folder.is_dir() else None
        if self._folder:
            self.name, self.revision = str(self._folder), None
            entries = (path.relative_to(folder) for pattern in ("*", "*/*") for path in folder.glob(pattern))
            self.files = sorted(str(path) for path in entries if (folder / path).is_file() and str(path)[0] != ".")
        elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not folder.parent.exists():
            self.revision, self.files = _hub_files(name, revision)
        else:
            raise UserError(
                f"There is no checkpoint at {name}. Give a folder, or a hub id whose first part is no folder here."
            )

    def path(self, file: str) -> Path:
        if file not in self.files:
            raise UserError(f"{self.name} lacks {file}. {_AGAIN}")
        if self._folder:
            return self._folder / file
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except Exception as error:  # the hub client's errors share no base class
            raise UserError(f"The hub did not serve {file} of {self.name} ({type(error).__name__}).") from None

    def folder(self) -> Path:
        """With the weights and every small file, for a library that opens them itself."""
        small = (
            name for name in self.files if "/" not in name and name.endswith((".json", ".txt", ".jinja", ".model"))
        )
        return [self.path(name) for name in (*self.shards, *small)][-1].parent

    def json(self, file: str) -> dict[str, Any]:
        return read_json(self.path(file), _AGAIN)

    @functools.cached_property
    def shards(self) -> list[str]:
        """The weight files, whether or not they are here."""
        return sorted(set(self._index.values())) or [_SINGLE]

    def shapes(self) -> Shapes:
        """Without reading or fetching any weights. Empty if there is neither a weight file nor an index."""
        found: dict[str, tuple[int, ...] | None] = {}
        for shard in self.shards:
            if shard in self.files:
                found |= self._header(shard)
            else:
                found |= {name: None for name, file in self._index.items() if file == shard}
        return found

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """One at a time, so that a model is never in memory twice."""
        for path in [self.path(shard) for shard in self.shards]:
            with _open(path) as file:
                yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of samples from all through the weight files: enough to tell one fine-tune from another, at once."""
        digest = hashlib.sha256()
        for path in map(self.path, self.shards):
            size = path.stat().st_size
            with path.open("rb") as file:
                for position in range(0, size, max(size // 512, 4096)):
                    file.seek(position)
                    digest.update(file.read(4096))
        return digest.hexdigest()

    def copy_to(self, folder: Path, replaced: Mapping[str, Tensor], leave_out: tuple[str, ...] = ()) -> None:
        """Every file but those whose names start so, with these tensors replaced in their stored precision."""
        if unplaced := replaced.keys() - self.shapes().keys():
            raise UserError(f"{self.name} has no place for the trained tensor {min(unplaced)}.")
        for name in (name for name in self.files if not name.startswith(leave_out)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if name not in self.shards:
                shutil.copyfile(self.path(name), folder / name)
                continue
            with _open(self.path(name)) as file:
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
                for key in tensors.keys() & replaced.keys():
                    tensors[key] = replaced[key].detach().to(tensors[key]).contiguous().clone()
                save_file(tensors, folder / name, file.metadata())

    @functools.cached_property
    def _index(self) -> dict[str, str]:
        index = self.json(_INDEX).get("weight_map") if _INDEX in self.files else {}
        if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
            raise UserError(f"The {_INDEX} of {self.name} has no usable weight_map. {_AGAIN}")
        return index

    def _header(self, shard: str) -> dict[str, tuple[int, ...]]:
        from huggingface_hub import parse_safetensors_file_metadata, try_to_load_from_cache

        if self._folder or isinstance(try_to_load_from_cache(self.name, shard, revision=self.revision), str):
            with _open(self.path(shard)) as file:
                return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        try:
            header = parse_safetensors_file_metadata(self.name, shard, revision=self.revision)
        except Exception as error:
            raise UserError(f"The hub did not serve {shard} of {self.name} ({type(error).__name__}).") from None
        return {name: tuple(tensor.shape) for name, tensor in header.tensors.items()}


def check_tensors(found: Shapes, wanted: Shapes, where: str) -> None:
    """Name what is missing, extra or misshapen, so that no weight is ever left random."""

    def some(names: list[str]) -> str:
        return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

    faults = []
    if missing := sorted(wanted.keys() - found.keys()):
        faults.append(f"missing {some(missing)}")
    if extra := sorted(found.keys() - wanted.keys()):
        faults.append(f"extra {some(extra)}")
    if misshapen := [
        f"{name} ({json.dumps(shape)}, not {json.dumps(wanted[name])})"
        for name, shape in found.items()
        if name in wanted and shape is not None and shape != wanted[name]
    ]:
        faults.append(f"misshapen {some(misshapen)}")
    if faults:
        raise UserError(f"The tensors of {where} do not fit its config: {'; '.join(faults)}. {_AGAIN}")


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is damaged or incomplete ({error}). {_AGAIN}") from None


def _hub_files(name: str, revision: str | None) -> tuple[str | None, list[str]]:
    from huggingface_hub import model_info, snapshot_download

    try:
        info = model_info(name, revision=revision)
        return info.sha, sorted(file.rfilename for file in info.siblings or () if file.rfilename[0] != ".")
    except Exception as error:
        cause = type(error).__name__
    try:  # compute nodes are often offline
        snapshot = Path(snapshot_download(name, revision=revision, local_files_only=True))
    except Exception:
        raise UserError(
            f"There is no checkpoint at {name}: it is no folder here, and the hub did not serve it ({cause})."
        ) from None
    return snapshot.name, Source(str(snapshot)).files
