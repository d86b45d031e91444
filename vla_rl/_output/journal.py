"""How a long command saves as it goes, and goes on after a stop.

Each piece of work that is done becomes a file in `out`/unfinished. A resumed command takes the same steps as an
unbroken one, but reads the pieces that are there. The folder goes once result.json is written.
"""

import json
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.runs import CONFIG, UNFINISHED, check_unused, finished_result, held, write_result
from vla_rl._support.errors import UserError
from vla_rl._support.files import atomic, plain_if_full, read_json, remove_scratch, scratch_path, write_json
from vla_rl._support.ranks import leads
from vla_rl._support.signals import sigterm_as_ctrl_c

FORMAT = 1
_SETTINGS = ".settings.json"
_ARRAY = "__array__"
_START_AGAIN = "Start a new run, with another out=."


class Journal:
    """The saved work of the run in `out`. Values are plain data that may hold arrays, and tuples return as lists.

    Nothing is written before the first save, so a command that is refused until then leaves no trace.
    """

    def __init__(self, out: Path, command: str) -> None:
        self.out = out
        self.folder = out / UNFINISHED
        self._command = command
        self._settings: dict[str, Any] = {}
        self._has_begun = False
        is_a_run = self.folder.is_dir() or (out / "result.json").exists()
        if is_a_run and (out / _SETTINGS).exists():
            self._settings = read_json(out / _SETTINGS, _START_AGAIN)

    def check_same(self, **settings: Any) -> None:
        """Refuse to go on if the run began with other values than these."""
        known = len(self._settings)
        for name, value in json.loads(json.dumps(settings, default=_as_plain)).items():
            if self._settings.setdefault(name, value) != value:
                raise UserError(
                    f"The run in {self.out} began with {name}={self._settings[name]}, and now has {value}. "
                    f"That cannot change on resuming. {_START_AGAIN}"
                )
        if self._has_begun and len(self._settings) > known:
            write_json(self.out / _SETTINGS, self._settings)

    def check_same_episodes(self, names: list[str]) -> None:
        """Refuse to go on with other episodes than the run began with. Saved work refers to them by number."""
        self.check_same(data=f"{len(names)} episodes (names {zlib.crc32(ascii(names).encode()):08x})")

    def result(self) -> dict[str, Any] | None:
        """Return the result if the run has finished."""
        return finished_result(self.out, self._command)

    def begin(self) -> None:
        """Mark the run as one that can be resumed. Saving does so too; call this before writing anything else."""
        if self._has_begun:
            return
        if self._settings:
            write_json(self.out / _SETTINGS, self._settings)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._has_begun = True

    def __contains__(self, key: str) -> bool:
        return self._path(key).exists()

    def save(self, key: str, value: Any) -> None:
        """Store a value under `key`, atomically."""
        arrays: list[np.ndarray] = []

        def set_aside(item: Any) -> Any:
            if not isinstance(item, np.ndarray):
                return item.item()  # a NumPy scalar
            arrays.append(item)
            return {_ARRAY: len(arrays) - 1}

        text = json.dumps({"format": FORMAT, "value": value}, default=set_aside)
        self.begin()
        with atomic(self._path(key)) as scratch:
            np.savez(scratch, *arrays, json=np.frombuffer(text.encode(), np.uint8), allow_pickle=False)

    def load(self, key: str) -> Any:
        """Return what was saved under `key`."""
        path = self._path(key)
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                entry = json.loads(
                    arrays["json"].tobytes(),
                    object_hook=lambda item: arrays[f"arr_{item[_ARRAY]}"] if _ARRAY in item else item,
                )
        except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} is damaged ({error}). Restore it, or start a new run.") from None
        if entry["format"] != FORMAT:
            raise UserError(f"{path} was written by another version of vla-rl. Finish the run with that one.")
        return entry["value"]

    def remember(self, key: str, work: Callable[[], Any]) -> Any:
        """Return what was saved under `key`, or else do the work and save it."""
        if key in self:
            return self.load(key)
        value = work()
        self.save(key, value)
        return value

    def forget(self, key: str) -> None:
        """Delete what is no longer needed."""
        self._path(key).unlink(missing_ok=True)

    def finish(self, result: dict[str, Any], write_report: Callable[[], None]) -> dict[str, Any]:
        """Write the report and then the result, delete the saved work, and return what result.json holds."""
        if not leads():
            return write_result(self.out, self._command, result)
        self.begin()
        try:
            write_report()
        except Exception:  # the result does not depend on its report, and resuming tries that again
            write_result(self.out, self._command, result)
            raise
        result = write_result(self.out, self._command, result)
        self._delete_folder()
        return result

    def abandon(self) -> None:
        """Leave no trace of a run that has proved to have nothing worth keeping."""
        if self.folder.exists():
            self._delete_folder()
        (self.out / _SETTINGS).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.npz"

    def _delete_folder(self) -> None:
        """It is renamed first, so that a kill cannot leave half of it."""
        shutil.rmtree(self.folder.rename(scratch_path(self.folder)), ignore_errors=True)


@contextmanager
def long_run(out: Path, command: str, resume: bool, **settings: Any) -> Iterator[Journal]:
    """Hold `out` for one command, treat SIGTERM as Ctrl-C, and yield the run's journal.

    The folder must be unused, unless `resume` finds a run in it. That must have the same `settings`.
    """
    with sigterm_as_ctrl_c(), plain_if_full(out), held(out, "latest"):
        journal = Journal(out, command)
        if not (resume and (journal.folder.is_dir() or journal.result())):
            check_unused(out, CONFIG)
        journal.check_same(format=FORMAT, command=command, **settings)
        if leads():
            remove_scratch(out)
        yield journal


def _as_plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
