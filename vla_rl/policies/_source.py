"""Someone else's checkpoint, in a folder or on the hub. Only the files that are asked for are fetched."""

import functools
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vla_rl._nn.storage import is_hub_id
from vla_rl._support.errors import UserError
from vla_rl._support.files import read_json

Shapes = Mapping[str, tuple[int, ...] | None]  # None: only the index is here, and it gives no shapes
DOWNLOAD_AGAIN = "Download the checkpoint again."
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_SMALL_FILES = (".json", ".txt", ".jinja", ".model")
_DEPTH = 2  # of a checkpoint's files within its folder
_ASSETS_DEPTH = 5  # openpi keeps its statistics as assets/OWNER/DATA/norm_stats.json, or without the first folder
_SAMPLES = 512  # for a fingerprint, from each weight file
_SAMPLE_BYTES = 4096


class Source:
    """The files of a checkpoint. `name` is a folder or a hub id, and `revision` one of that id's commits."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        folder = Path(name).expanduser()
        self._folder: Path | None = None
        self.revision: str | None = None
        if folder.is_dir():
            self._folder = folder.absolute()
            self.name = str(self._folder)
            self.files = _folder_files(folder)
        elif is_hub_id(name):
            self.name = name
            self.revision, self.files = _hub_files(name, revision)
        else:
            raise UserError(
                f"There is no checkpoint at {name}. Give a folder, or a hub id whose first part is no folder here."
            )

    @property
    def on_hub(self) -> bool:
        """Whether `name` is a hub id."""
        return self._folder is None

    def path(self, file: str) -> Path:
        """Return where one of its files is, after fetching it if need be."""
        if file not in self.files:
            raise UserError(f"{self.name} lacks {file}. {DOWNLOAD_AGAIN}")
        if self._folder:
            return self._folder / file
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except Exception as error:  # the hub client's errors share no base class
            raise self._not_served(file, error) from None

    def folder(self) -> Path:
        """Return a folder with the weights and every small file, for a library that opens them itself."""
        small = [name for name in self.files if "/" not in name and name.endswith(_SMALL_FILES)]
        paths = [self.path(name) for name in (*self.shards, *small)]
        return paths[-1].parent

    def json(self, file: str) -> dict[str, Any]:
        """Return the content of one of its JSON files."""
        return read_json(self.path(file), DOWNLOAD_AGAIN)

    def config(self) -> dict[str, Any]:
        """Return its config.json, or nothing if it has none."""
        return self.json("config.json") if "config.json" in self.files else {}

    @functools.cached_property
    def shards(self) -> list[str]:
        """The weight files, whether or not they are here."""
        return sorted(set(self._index.values())) or [_SINGLE_FILE]

    def shapes(self) -> Shapes:
        """Return each tensor's shape, without reading or fetching weights. Empty with no weight file and no index."""
        found: dict[str, tuple[int, ...] | None] = {}
        for shard in self.shards:
            if shard in self.files:
                found.update(self._shapes_in(shard))
            else:
                found.update({name: None for name, file in self._index.items() if file == shard})
        return found

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the named tensors one at a time, so that a model is never in memory twice."""
        paths = [self.path(shard) for shard in self.shards]  # a missing file is noticed before any is read
        for path in paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118
                    yield name, file.get_tensor(name)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of samples from all through the weight files: enough to tell one fine-tune from another, at once."""
        digest = hashlib.sha256()
        for shard in self.shards:
            path = self.path(shard)
            size = path.stat().st_size
            stride = max(size // _SAMPLES, _SAMPLE_BYTES)
            with path.open("rb") as file:
                for position in range(0, size, stride):
                    file.seek(position)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()

    def copy_to(self, folder: Path, replaced: Mapping[str, Tensor], leave_out: tuple[str, ...] = ()) -> None:
        """Copy every file whose name starts with none of `leave_out`. `replaced` tensors keep the stored precision."""
        unplaced = replaced.keys() - self.shapes().keys()
        if unplaced:
            raise UserError(f"{self.name} has no place for the trained tensor {min(unplaced)}.")
        for name in self.files:
            if name.startswith(leave_out):
                continue
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if name in self.shards:
                _copy_weights(self.path(name), folder / name, replaced)
            else:
                shutil.copyfile(self.path(name), folder / name)

    @functools.cached_property
    def _index(self) -> dict[str, str]:
        """The weight file of each tensor, if there are several files."""
        index = self.json(_INDEX_FILE).get("weight_map") if _INDEX_FILE in self.files else {}
        if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
            raise UserError(f"The {_INDEX_FILE} of {self.name} has no usable weight_map. {DOWNLOAD_AGAIN}")
        return index

    def _shapes_in(self, shard: str) -> dict[str, tuple[int, ...]]:
        from huggingface_hub import parse_safetensors_file_metadata, try_to_load_from_cache

        is_here = self._folder or isinstance(try_to_load_from_cache(self.name, shard, revision=self.revision), str)
        if is_here:
            with _open(self.path(shard)) as file:
                return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        try:
            header = parse_safetensors_file_metadata(self.name, shard, revision=self.revision)
        except Exception as error:
            raise self._not_served(shard, error) from None
        return {name: tuple(tensor.shape) for name, tensor in header.tensors.items()}

    def _not_served(self, file: str, error: Exception) -> UserError:
        return UserError(f"The hub did not serve {file} of {self.name} ({type(error).__name__}).")


def check_tensors(
    found: Shapes, wanted: Shapes, where: str, remedy: str = DOWNLOAD_AGAIN, wanted_by: str = "its config"
) -> None:
    """Name what is missing, extra or misshapen, so that no weight is ever left random."""
    faults = {
        "missing": sorted(wanted.keys() - found.keys()),
        "extra": sorted(found.keys() - wanted.keys()),
        "misshapen": [
            f"{name} ({json.dumps(shape)}, not {json.dumps(wanted[name])})"
            for name, shape in found.items()
            if name in wanted and shape is not None and shape != wanted[name]
        ],
    }
    described = [f"{fault} {_first_few(names)}" for fault, names in faults.items() if names]
    if described:
        raise UserError(f"The tensors of {where} do not fit {wanted_by}: {'; '.join(described)}. {remedy}")


def _first_few(names: list[str]) -> str:
    listed = ", ".join(names[:3])
    return f"{listed} and {len(names) - 3} more" if len(names) > 3 else listed


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is damaged or incomplete ({error}). {DOWNLOAD_AGAIN}") from None


def _copy_weights(source: Path, target: Path, replaced: Mapping[str, Tensor]) -> None:
    with _open(source) as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        for name in tensors.keys() & replaced.keys():
            tensors[name] = replaced[name].detach().to(tensors[name]).contiguous().clone()
        save_file(tensors, target, file.metadata())


def _folder_files(folder: Path) -> list[str]:
    """Deep folders are searched only beside a weight file, since the user may have named any folder at all."""
    depth = _ASSETS_DEPTH if (folder / _SINGLE_FILE).is_file() else _DEPTH
    files = []
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        inside = Path(parent).relative_to(folder)
        is_deepest = len(inside.parts) + 1 >= depth
        subfolders[:] = [] if is_deepest else [name for name in subfolders if not name.startswith(".")]
        files += [str(inside / name) for name in names if Path(parent, name).is_file()]
    return sorted(file for file in files if not file.startswith("."))


def _hub_files(name: str, revision: str | None) -> tuple[str | None, list[str]]:
    """Return a hub id's commit and files."""
    from huggingface_hub import model_info

    try:
        info = model_info(name, revision=revision)
        files = [file.rfilename for file in info.siblings or ()]
        return info.sha, sorted(file for file in files if not file.startswith("."))
    except Exception as error:
        cause = type(error).__name__
    snapshot = _cached_snapshot(name, revision)  # compute nodes are often offline
    if snapshot is None:
        raise UserError(
            f"There is no checkpoint at {name}: it is no folder here, and the hub did not serve it ({cause})."
        )
    return snapshot.name, _folder_files(snapshot)


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    """Return the cache's folder for this commit, or else for the commit that was last fetched from.

    Files are fetched by commit, and the hub's client then leaves no record of which commit is `main`.
    """
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}" / "snapshots"
    found = [folder for folder in snapshots.glob("*/") if revision in (None, folder.name)]
    return max(found, key=lambda folder: folder.stat().st_mtime, default=None)
