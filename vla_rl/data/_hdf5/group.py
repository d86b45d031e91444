"""What the layouts share: an episode is one group of a file, with a row for each step in each of its data sets."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from vla_rl._support.errors import Unusable
from vla_rl.data._decode import read_still
from vla_rl.data._names import order_cameras
from vla_rl.data._recording import Recording

Header = dict[str, str]  # a group's attributes
# h5py's own choice of compressed chunks spans many frames. With too small a cache, each frame would unpack them anew.
_CHUNK_CACHE = {"rdcc_nbytes": 64 << 20, "rdcc_nslots": 10_007}


class GroupEpisode(Recording):
    """`actions` is the data set whose rows count the steps, and `images` has that of each camera."""

    def __init__(self, name: str, path: Path, group: h5py.Group, actions: str, images: dict[str, str]) -> None:
        self.name = name
        self.cameras = order_cameras(images)
        self._path = path
        self._group = group.name
        self._actions = actions
        self._images = images

    @contextmanager
    def _open(self) -> Iterator[h5py.Group]:
        with h5py.File(self._path, locking=False, **_CHUNK_CACHE) as file:
            yield file[self._group]

    def _count(self) -> int:
        with self._open() as group:
            return len(group[self._actions])

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        length = self.length
        with self._open() as group:
            images = group[self._images[camera]]
            if len(images) < length:
                raise Unusable(f"{self.name} has {len(images)} images from {camera} for {length} actions.")
            for index in indices:
                yield images[index] if is_video(images) else _decoded(images[index])

    def _column_names(self) -> Sequence[str]:
        names: list[str] = []

        def note(name: str, item: object) -> None:
            is_numbers = isinstance(item, h5py.Dataset) and item.dtype.kind in "biuf" and item.ndim in (1, 2)
            if is_numbers and len(item) == steps and name not in self._images.values():  # type: ignore[arg-type]
                names.append(name)

        with self._open() as group:
            steps = len(group[self._actions])
            group.visititems(note)
        return [name for name in names if not name.startswith("next_obs/")]

    def _joined(self, names: Sequence[str]) -> np.ndarray | None:
        """Return one data set as it is, or several side by side. None if any is missing."""
        with self._open() as group:
            if not names or not all(isinstance(group.get(name), h5py.Dataset) for name in names):
                return None
            parts = [group[name][:] for name in names]
        return parts[0] if len(parts) == 1 else np.column_stack(parts)


def is_video(item: object) -> bool:
    """Return whether this is uint8 [T, h, w, 3]."""
    return isinstance(item, h5py.Dataset) and item.dtype == np.uint8 and item.shape[3:] == (3,)


def read_header(group: h5py.Group, keys: Sequence[str] | None = None) -> Header:
    """Return a group's attributes as text: those in `keys`, or all."""
    return {key: as_text(group.attrs[key]) for key in group.attrs if keys is None or key in keys}


def as_text(value: object) -> str:
    """Return an attribute or a name, which h5py may give as bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def json_in(header: Mapping[str, str], key: str) -> dict[str, Any]:
    """Return the mapping in an attribute, which is empty if there is none."""
    with suppress(ValueError):
        value = json.loads(header.get(key, ""))
        if isinstance(value, dict):
            return value
    return {}


def _decoded(cell: np.ndarray | bytes) -> np.ndarray:
    """ALOHA's recorder gives RGB to OpenCV, which takes it for BGR. So its JPEGs have red and blue swapped."""
    return read_still(io.BytesIO(bytes(cell)))[..., ::-1]
