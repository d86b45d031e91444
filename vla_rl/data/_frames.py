"""A data set decoded once for training, with its images in scratch files."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from vla_rl._support.console import progress, say
from vla_rl._support.draws import Draws
from vla_rl._support.errors import Unusable, UserError
from vla_rl._support.files import explain
from vla_rl._support.framing import Framing
from vla_rl._support.pixels import all_framed
from vla_rl.data._described import by_data_set
from vla_rl.data._layout import Layout, read_instructions, read_steps
from vla_rl.data._recording import Recording

_BLOCK_BYTES = 32 << 20  # decoded at a time
_SPARE_BYTES = 100 << 20  # for the checkpoint
_MAX_WARNINGS = 10


class ImageFile:
    """uint8 [N, size, size, 3] in a file. It is read, not mapped: mapped pages would count as the process's memory."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file = file
        self._frame_shape = (size, size, 3)
        self._frame_bytes = 3 * size * size

    def write(self, row: int, frames: np.ndarray) -> None:
        """Store `frames` from `row` on."""
        self._file.seek(row * self._frame_bytes)
        self._file.write(np.ascontiguousarray(frames).data)
        self._file.flush()

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        frames = np.empty((len(rows), *self._frame_shape), np.uint8)
        for frame, row in zip(frames, rows.tolist(), strict=True):
            self._file.seek(row * self._frame_bytes)
            self._file.readinto(frame.data)  # type: ignore[attr-defined]
        return frames


class Lesson(NamedTuple):
    """An episode of T frames that is on no disk, with a teacher's action for each."""

    images: Mapping[str, np.ndarray]  # uint8 [T, h, w, 3]
    state: np.ndarray  # [T, S]
    actions: np.ndarray  # [T, A]
    instruction: str
    privileged: np.ndarray | None = None  # [T, P]


@dataclass(frozen=True)
class Frames:
    """A row for each of the N frames of the episodes in `used`."""

    images: Mapping[str, ImageFile | np.ndarray]  # uint8 [N, h, w, 3]
    state: np.ndarray  # [N, S]
    actions: np.ndarray  # [N, A]: what the expert asked for
    disturbed: np.ndarray  # [N]: whether another action ran instead
    weight: np.ndarray  # [N]: of each action's loss; their mean is 1
    episode: np.ndarray  # [N]: an index into `used`
    used: list[Recording]
    unusable: dict[str, str]  # names and causes
    instruction: np.ndarray | None = None  # [N]; None: each frame has that of its episode
    held_out: Sequence[int] = ()  # indices into `used`
    privileged: np.ndarray | None = None  # [N, P]: the simulator's truth, if every episode has it

    def instructions(self, rows: np.ndarray) -> list[str]:
        """Return the instruction of each of these frames."""
        if self.instruction is None:
            return [self.used[index].instruction for index in self.episode[rows]]
        return self.instruction[rows].tolist()

    def extended(self, lessons: Sequence[Lesson]) -> "Frames":
        """Return these frames and then the lessons'. Both share the scratch files."""
        assert self.instruction is not None
        lengths = [len(lesson.state) for lesson in lessons]
        for camera, file in self.images.items():
            assert isinstance(file, ImageFile)
            file.write(len(self.state), np.concatenate([lesson.images[camera] for lesson in lessons]))
        instructions = np.array([lesson.instruction for lesson in lessons], object)
        return replace(
            self,
            state=np.concatenate([self.state, *(lesson.state for lesson in lessons)]),
            actions=np.concatenate([self.actions, *(lesson.actions for lesson in lessons)]),
            disturbed=np.append(self.disturbed, np.zeros(sum(lengths), bool)),
            weight=np.append(self.weight, np.ones(sum(lengths), np.float32)),
            episode=np.append(self.episode, len(self.used) + np.repeat(np.arange(len(lessons)), lengths)),
            used=self.used + [Recording()] * len(lessons),
            instruction=np.append(self.instruction, np.repeat(instructions, lengths)),
            privileged=_joined([self.privileged, *(lesson.privileged for lesson in lessons)]),
        )

    @cached_property
    def draws(self) -> Draws:
        """Draws rows that are not held out, each as often as the weight of its data set says."""
        weights = np.array([episode.weight for episode in self.used])
        weights[list(self.held_out)] = 0
        return Draws(weights[self.episode])

    @cached_property
    def stretch(self) -> np.ndarray:
        """[N]: a number that rises with each episode, and wherever the instruction changes within one."""
        if self.instruction is None:
            return self.episode
        changes = self.instruction[1:] != self.instruction[:-1]
        return self.episode + np.cumsum(np.append(False, changes), dtype=np.int32)


class _Columns(NamedTuple):
    """One episode's rows of `Frames`, without its images."""

    state: np.ndarray
    actions: np.ndarray
    disturbed: np.ndarray
    weight: np.ndarray
    instruction: np.ndarray
    privileged: np.ndarray | None


def _joined(parts: Sequence[np.ndarray | None]) -> np.ndarray | None:
    known = [part for part in parts if part is not None]
    return np.concatenate(known) if len(known) == len(parts) else None


@contextmanager
def decoded(
    episodes: Sequence[Recording], layout: Layout, weights: Mapping[str, np.ndarray | None], folder: Path
) -> Iterator[Frames]:
    """Yield the frames of the episodes that can be read. `weights` has, by episode, those of its steps.

    The scratch files in `folder` have no names, so they go even if the process is killed.
    """
    _check_each_data_set(episodes, layout)
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _check_space(episodes, layout, folder)
            images = {
                camera: ImageFile(stack.enter_context(tempfile.TemporaryFile(dir=folder)), layout.image_size)
                for camera in layout.cameras
            }
            frames = _decode(episodes, layout, weights, images)
        except OSError as error:
            with suppress(OSError):  # closing tries the failed write again
                stack.close()
            raise explain(error, folder) from None
        yield frames


def read_framed(
    episode: Recording,
    source: str,
    indices: Sequence[int] | np.ndarray,
    framing: Framing,
    camera: str,
    flips: tuple[int, ...] = (),
) -> np.ndarray:
    """Return frames of the data's camera `source` as the input of a policy's `camera`: uint8 [n, size, size, 3]."""
    framing = _framing_left(episode, source, framing, camera)
    if framing == Framing(framing.size):  # readers stretch as they decode, and a simulator draws at this size
        return np.flip(episode.frames(source, indices, framing.size), flips)
    block = max(_BLOCK_BYTES // episode.frames(source, indices[:1]).nbytes, 1)
    wholes = (episode.frames(source, indices[first : first + block]) for first in range(0, len(indices), block))
    return np.concatenate([all_framed(np.flip(whole, flips), framing, camera) for whole in wholes])


def _framing_left(episode: Recording, source: str, wanted: Framing, camera: str) -> Framing:
    """Return what remains to be done. A policy's own recordings are cropped already, and must not be cropped twice."""
    recorded = episode.conventions.framing if episode.conventions else None
    if recorded is None:
        return wanted
    recorded = recorded.renamed({camera: source})
    if recorded.shows_the_same(wanted, [camera]):
        return Framing(wanted.size, filter=wanted.filter)
    if recorded.only_stretches and wanted.fit == "stretch":  # a crop is given in shares, which stretching keeps
        return wanted
    raise Unusable(
        f"The frames of {episode.name} were recorded as: {recorded.describe()}. They cannot be made into: "
        f"{wanted.describe()}. Keep the framing of the recording."
    )


def _check_each_data_set(episodes: Sequence[Recording], layout: Layout) -> None:
    """Of several data sets, none may be left out whole."""
    data_sets = by_data_set(episodes)
    if len(data_sets) == 1:
        return
    for data_set in data_sets:
        causes = []
        for episode in data_set:
            try:
                _read_columns(episode, layout, None)
                for camera in layout.cameras.values():
                    episode.frames(camera, [0])
                break
            except Unusable as error:
                causes.append(str(error))
        else:
            raise UserError(f"One of the data sets has no episode that can be cloned with the others. {causes[0]}")


def _check_space(episodes: Sequence[Recording], layout: Layout, folder: Path) -> None:
    needed = _SPARE_BYTES
    for episode in episodes:
        with suppress(Unusable):
            needed += episode.length * len(layout.cameras) * 3 * layout.image_size**2
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"The decoded frames need {needed / 1e9:.1f} GB in {folder}, and {free / 1e9:.1f} GB is free. "
            "Lower image_size, use fewer cameras, or move out=."
        )


def _decode(
    episodes: Sequence[Recording],
    layout: Layout,
    weights: Mapping[str, np.ndarray | None],
    images: dict[str, ImageFile],
) -> Frames:
    used: list[Recording] = []
    parts: list[_Columns] = []
    unusable: dict[str, str] = {}
    rows = 0
    with progress("Decoding", len(episodes)) as advance:
        for episode in episodes:
            try:
                columns = _read_columns(episode, layout, weights.get(episode.name))
                _copy_images(episode, layout, images, rows)  # the next episode overwrites a part that is left
            except Unusable as error:
                unusable[episode.name] = str(error)
                if len(unusable) <= _MAX_WARNINGS:
                    say(f"Warning: skipping {episode.name}. {error}")
            else:
                used.append(episode)
                parts.append(columns)
                rows += episode.length
            advance()
    if not used:
        raise UserError(f"No episode can be cloned. {next(iter(unusable.values()))}")
    weight = np.concatenate([part.weight for part in parts])
    return Frames(
        images=images,
        state=np.concatenate([part.state for part in parts]),
        actions=np.concatenate([part.actions for part in parts]),
        disturbed=np.concatenate([part.disturbed for part in parts]),
        weight=(weight / weight.mean()).astype(np.float32),
        episode=np.repeat(np.arange(len(used), dtype=np.int32), [episode.length for episode in used]),
        used=used,
        unusable=unusable,
        instruction=np.concatenate([part.instruction for part in parts]),
        privileged=_joined([part.privileged for part in parts]),
    )


def _read_columns(episode: Recording, layout: Layout, weight: np.ndarray | None) -> _Columns:
    actions, state = read_steps(episode)
    if not episode.instruction:
        raise Unusable(f"{episode.name} has no instruction. Give one, as in data.instruction='open the drawer'.")
    if actions.shape[1] != layout.action_spec.size or state.shape[1] != layout.state_size:
        raise Unusable(f"{episode.name} has actions or states of another size than the first episode's.")
    fits = episode.conventions.action_spec == layout.action_spec if episode.conventions else layout.declared
    if not fits:
        raise Unusable(f"{episode.name} has other conventions than the first episode's.")
    disturbed = episode.column("disturbed")
    return _Columns(
        state=state,
        actions=actions,
        disturbed=np.zeros(episode.length, bool) if disturbed is None else disturbed.ravel().astype(bool),
        weight=np.ones(episode.length) if weight is None else weight,
        instruction=read_instructions(episode),
        privileged=episode.column("sim_privileged"),
    )


def _copy_images(episode: Recording, layout: Layout, images: dict[str, ImageFile], row: int) -> None:
    for camera, source in layout.cameras.items():
        block = max(_BLOCK_BYTES // (3 * layout.image_size**2), 1)
        for first in range(0, episode.length, block):
            end = min(first + block, episode.length)
            frames = read_framed(episode, source, range(first, end), layout.framing, camera, layout.flips)
            images[camera].write(row + first, frames)
