"""One recorded episode, whatever format holds it."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import pyarrow as pa
from PIL import Image

from vla_rl._settings.data import DataSource
from vla_rl._support.errors import Unusable, UserError, check_count
from vla_rl._support.framing import Framing
from vla_rl.types import ActionSpec

MAX_SIZE = 4096
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_MAX_POINTER_BYTES = 1024
# What the libraries raise for a damaged file. Pillow's SyntaxError is a broken PNG, and h5py raises RuntimeError.
_DAMAGE = (OSError, EOFError, ValueError, LookupError, TypeError, RuntimeError, SyntaxError)
_LIBRARY_ERRORS = (av.FFmpegError, pa.ArrowException, Image.DecompressionBombError, zlib.error)


@dataclass(frozen=True)
class Conventions:
    """What a policy must know of its data. Few formats record it."""

    action_spec: ActionSpec
    cameras: tuple[str, ...] = ()  # that every episode should have
    scene: dict[str, Any] = field(default_factory=dict)  # the environment's tasks, shift and perturb
    framing: Framing | None = None  # what has been done to the cameras' frames; None if they are their own


class Recording:
    """An episode on disk. It holds no frames and no open file, and may be read from several threads.

    `length`, `frames`, `stream` and `column` raise `Unusable` if the episode cannot be read. Nothing else raises.
    """

    name: str
    """Unique and stable in its source."""
    instruction: str = ""
    """Empty if it is blank or unknown. If the task changes on the way, it is the first."""
    success: bool | None = None
    """None if the source does not say."""
    cameras: tuple[str, ...] = ()
    """The main view first, wrist views last."""
    fps: float | None = None
    """Frames a second, if the source says."""
    keyframes: tuple[int, ...] = ()
    """The frames at which annotated sub-tasks end."""
    conventions: Conventions | None = None
    """What its actions mean and which scene it shows, if the source records that."""
    source: DataSource | None = None
    """What the user said of its data set, if that was more than one path."""

    @property
    def weight(self) -> float:
        """How often training draws its frames, against those of other data sets."""
        return self.source.weight if self.source else 1.0

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The names under which its format stores numbers for each frame."""
        try:
            with reading(self.name):
                return tuple(self._column_names())
        except Unusable:
            return ()

    @cached_property
    def length(self) -> int:
        """The number of frames."""
        with reading(self.name):
            length = self._count()
        if length < 1:
            raise Unusable(f"{self.name} has no frames.")
        return length

    def frames(self, camera: str, indices: Sequence[int] | np.ndarray, size: int | None = None) -> np.ndarray:
        """Return uint8 [n, h, w, 3], upright RGB, in the order of `indices`. `size` stretches them to a square."""
        if size is not None:
            check_count("size", size, 1, MAX_SIZE)
        asked = np.asarray(indices, np.int64)
        outside = asked[(asked < 0) | (asked >= self.length)]
        if camera not in self.cameras:
            raise Unusable(self._why_no_camera(camera))
        if len(outside):
            raise Unusable(f"{self.name} has no frame {outside[0]}: its length is {self.length}.")
        if not len(asked):
            return self.frames(camera, [0], size)[:0]

        ascending = np.unique(asked).tolist()
        frames = None
        with reading(self.name):
            for index, pixels in zip(ascending, self._read(camera, ascending, size), strict=True):
                if frames is None:
                    height, width = (size, size) if size else pixels.shape[:2]
                    frames = np.empty((len(asked), height, width, 3), np.uint8)
                frames[asked == index] = stretch(pixels, height, width)
        assert frames is not None
        return frames

    def stream(self, camera: str, size: int | None = None) -> Iterator[np.ndarray]:
        """Yield every frame in turn, as `frames` gives it, so that a long episode need not fit in memory."""
        height, width = self.frames(camera, [0], size).shape[1:3]
        indices = list(range(self.length))
        with reading(self.name):
            for _, pixels in zip(indices, self._read(camera, indices, size), strict=True):
                yield stretch(pixels, height, width)

    def column(self, name: str) -> np.ndarray | None:
        """Return a row for each frame, or None if the episode has no such column.

        `name` is "action", "state", "disturbed", "gripper", "instruction", or one of `columns`. Row t of
        "action" is what was done after frame t was seen. "instruction" differs between rows if the task changes.
        """
        with reading(self.name):
            values = self._instructions() if name == "instruction" else self._column(name)
        if values is not None and len(values) != self.length:
            raise Unusable(f"{self.name} has {len(values)} rows of {name} for {self.length} frames.")
        return values

    def __repr__(self) -> str:
        return f"Recording({self.name!r})"

    def _count(self) -> int:
        raise NotImplementedError

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        """Yield the frames at ascending `indices`, at any size. `size` is what they will be stretched to."""
        raise NotImplementedError

    def _column(self, name: str) -> np.ndarray | None:
        return None

    def _column_names(self) -> Sequence[str]:
        return ()

    def _simulation(self) -> tuple[Any, np.ndarray]:
        """Return its `RecordedScene`, and the simulator's state at each frame."""
        states = self.column("sim_state")
        if states is None or not self.conventions or not self.conventions.scene:
            raise UserError("It holds none of the simulator's states. Record it again with `vla-rl demos`.")
        from vla_rl.sim.replay import RecordedScene  # slow to import
        from vla_rl.sim.tasks import resolve_tasks

        number, fixtures = (np.asarray(self.column(name))[0] for name in ("sim_task", "sim_fixtures"))
        (task,) = resolve_tasks(self.conventions.scene["tasks"][number.item()])
        return RecordedScene(task, fixtures, states), states

    def _why_no_camera(self, camera: str) -> str:
        return f"{self.name} has no camera {camera!r}. It has: {', '.join(self.cameras) or 'none'}."

    def _instructions(self) -> np.ndarray:
        return np.array([self.instruction] * self.length, object)


class Broken(Recording):
    """An episode that is known to be unusable, kept so that results list it."""

    def __init__(self, name: str, cause: str) -> None:
        self.name = name
        self._cause = cause

    def _count(self) -> int:
        raise Unusable(self._cause)


class FileVersion(NamedTuple):
    """A file as it is now. As a cache's key, it makes a file that has changed be read afresh."""

    path: Path
    modified_ns: int
    size: int

    @classmethod
    def of(cls, path: Path) -> "FileVersion":
        """Return the present version of the file at `path`."""
        check_downloaded(path)
        status = path.stat()
        return cls(path, status.st_mtime_ns, status.st_size)


def check_downloaded(path: Path) -> None:
    """Refuse the small text file that a clone made without Git LFS has in place of the real one."""
    if path.stat().st_size < _MAX_POINTER_BYTES and path.read_bytes().startswith(_LFS_POINTER):
        raise Unusable(f"{path.name} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its folder.")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn a library's complaint about a file into `Unusable`."""
    try:
        yield
    except Unusable:
        raise
    except _DAMAGE + _LIBRARY_ERRORS as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0] or type(error).__name__
        raise Unusable(f"{name} cannot be read: {cause.rstrip('.')}.") from None


def switched_gripper(actions: np.ndarray | None) -> np.ndarray | None:
    """Return the last of an action's seven numbers, if it only switches, as a gripper's command does."""
    ends_in_a_switch = actions is not None and actions.shape[1:] == (7,) and np.isin(actions[:, -1], (-1, 0, 1)).all()
    return actions[:, -1] if ends_in_a_switch else None  # type: ignore[index]


def stretch(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return a frame at another size, antialiased."""
    if pixels.shape[:2] == (height, width):
        return pixels
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))
