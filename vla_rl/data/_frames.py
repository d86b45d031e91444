"""A data set decoded once for training, with its images in scratch files."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from vla_rl._support.console import progress, say
from vla_rl._support.errors import Unusable, UserError
from vla_rl._support.files import explain
from vla_rl.data._layout import Layout, read_steps
from vla_rl.data._recording import Recording

_BLOCK_BYTES = 32 << 20  # decoded at a time
_SPARE_BYTES = 100 << 20  # for the checkpoint
_WARNINGS = 10


class Images:
    """uint8 [N, h, w, 3] in a file. It is read, not mapped: mapped pages would count as the process's memory."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._bytes, self.frame_shape = file, 3 * size * size, (size, size, 3)

    def write(self, row: int, frames: np.ndarray) -> None:
        self._file.seek(row * self._bytes)
        self._file.write(np.ascontiguousarray(frames).data)
        self._file.flush()

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        frames = np.empty((len(rows), *self.frame_shape), np.uint8)
        for frame, row in zip(frames, rows.tolist(), strict=True):
            self._file.seek(row * self._bytes)
            self._file.readinto(frame.data)  # type: ignore[attr-defined]
        return frames


@dataclass(frozen=True)
class Frames:
    """A row for each frame of the episodes in `used`."""

    images: dict[str, Images]
    state: np.ndarray
    actions: np.ndarray  # what the expert asked for
    disturbed: np.ndarray  # whether another action ran instead
    weight: np.ndarray  # of each action's loss; their mean is 1
    episode: np.ndarray  # an index into `used`
    used: list[Recording]
    unusable: dict[str, str]  # names and causes


@contextmanager
def decoded(
    episodes: Sequence[Recording], layout: Layout, weights: Mapping[str, np.ndarray | None], folder: Path
) -> Iterator[Frames]:
    """The scratch files in `folder` have no names, so they go even if the process is killed."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _check_space(episodes, layout, folder)
            images = {
                camera: Images(stack.enter_context(tempfile.TemporaryFile(dir=folder)), layout.image_size)
                for camera in layout.cameras
            }
            frames = _fill(images, episodes, layout, weights)
        except OSError as error:
            with suppress(OSError):  # closing tries the failed write again
                stack.close()
            raise explain(error, folder) from None
        yield frames


def _check_space(episodes: Sequence[Recording], layout: Layout, folder: Path) -> None:
    needed = _SPARE_BYTES
    for episode in episodes:
        with suppress(Unusable):
            needed += episode.length * len(layout.cameras) * 3 * layout.image_size**2
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"The decoded frames need {needed / 1e9:.1f} GB in {folder}, and {free / 1e9:.1f} GB is free. "
            "Lower image_size, use fewer cameras, or move out=."
        )


def _fill(
    images: dict[str, Images], episodes: Sequence[Recording], layout: Layout, weights: Mapping[str, np.ndarray | None]
) -> Frames:
    used: list[Recording] = []
    parts, unusable, rows = [], {}, 0
    with progress("Decoding", len(episodes)) as advance:
        for episode in episodes:
            try:
                columns = _columns(episode, layout)
                _copy_images(episode, layout, images, rows)  # the next episode overwrites a part that is left
            except Unusable as error:
                unusable[episode.name] = str(error)
                if len(unusable) <= _WARNINGS:
                    say(f"Warning: skipping {episode.name}. {error}")
            else:
                weight = np.ones(episode.length) if (given := weights.get(episode.name)) is None else given
                parts.append((*columns, weight, np.full(episode.length, len(used), np.int32)))
                used.append(episode)
                rows += episode.length
            advance()
    if not used:
        raise UserError(f"No episode can be cloned. {next(iter(unusable.values()))}")
    state, actions, disturbed, weight, owner = map(np.concatenate, zip(*parts, strict=True))
    return Frames(images, state, actions, disturbed, (weight / weight.mean()).astype(np.float32), owner, used, unusable)


def _columns(episode: Recording, layout: Layout) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    actions, state = read_steps(episode)
    if not episode.instruction:
        raise Unusable(f"{episode.name} has no instruction.")
    if (actions.shape[1], state.shape[1]) != (layout.action_spec.size, layout.state_size):
        raise Unusable(f"{episode.name} has actions or states of another size than the first episode's.")
    if not (episode._conventions.action_spec == layout.action_spec if episode._conventions else layout.declared):
        raise Unusable(f"{episode.name} has other conventions than the first episode's.")
    disturbed = episode.column("disturbed")
    return state, actions, np.zeros(len(state), bool) if disturbed is None else disturbed.ravel().astype(bool)


def _copy_images(episode: Recording, layout: Layout, images: dict[str, Images], row: int) -> None:
    block = max(_BLOCK_BYTES // (3 * layout.image_size**2), 1)
    for name, camera in layout.cameras.items():
        for first in range(0, episode.length, block):
            frames = episode.frames(camera, range(first, min(first + block, episode.length)), layout.image_size)
            images[name].write(row + first, np.flip(frames, layout.flips))
