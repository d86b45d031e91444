"""Claim a run's folder, record its config there, and leave the folder as it was if the command is refused."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vla_rl._output.runs import CONFIG, check_unused, held
from vla_rl._support.errors import UserError
from vla_rl._support.files import atomic, exclusive, write_text
from vla_rl.cli._parts import Config
from vla_rl.cli._records import WORKING_DIRECTORY, record_text
from vla_rl.cli._yaml import read_config

_AUDIT = "audit"  # all that `train` writes before its first save
_EARLIER_AUDIT = ".earlier-audit"


def new_folder_name(label: str) -> str:
    """Return a path under runs/ that no other process takes."""
    return f"runs/{label.replace(' ', '-')}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"


def write_record(out: Path, config: Config) -> None:
    """Write config.yaml, unless it says this already. The folder must have been claimed."""
    text = record_text(config)
    if not (out / CONFIG).is_file() or (out / CONFIG).read_bytes() != text.encode():
        write_text(out / CONFIG, text)


@contextmanager
def claimed(out: Path, resume: bool) -> Iterator[None]:
    """Hold the folder for one command. Unless it is resumed, it must be new, or its run must have produced nothing."""
    if not resume:
        _check_is_free(out)
    with held(out, CONFIG), _training_lock_tried(out):
        if not resume:
            _check_is_free(out)  # again, since another command may have ended just before the lock was taken
        with _undone_if_fruitless(out, resume):
            yield


def _check_is_free(out: Path) -> None:
    """A run that was killed or refused before its first result does not stand in the way of a second try."""
    leftovers: tuple[str, ...] = ()
    with suppress(UserError, OSError):
        earlier = read_config(out / CONFIG, "")
        if WORKING_DIRECTORY in earlier or earlier.keys() >= {"out", "policy_settings"}:  # no file of the user's
            leftovers = (CONFIG, _AUDIT, "latest") if _is_unfinished_save(out / "latest") else (CONFIG, _AUDIT)
    check_unused(out, *leftovers)


def _is_unfinished_save(latest: Path) -> bool:
    """A kill during the very first save leaves the folder with no checkpoint in it."""
    return latest.is_dir() and all(entry.name.startswith((".", "shards-", "README.md")) for entry in latest.iterdir())


@contextmanager
def _training_lock_tried(out: Path) -> Iterator[None]:
    """A program that calls a command's function itself holds only this lock."""
    lock_file = out / ".latest.lock"
    was_there = lock_file.exists()
    if was_there:
        with exclusive(out / "latest", wait=False):
            pass
    try:
        yield
    finally:
        if not was_there:
            lock_file.unlink(missing_ok=True)


@contextmanager
def _undone_if_fruitless(out: Path, resume: bool) -> Iterator[None]:
    record = out / CONFIG
    earlier = (record.read_bytes(), record.stat()) if record.is_file() else None
    if not resume and (out / _AUDIT).exists():  # it may be of another model
        shutil.rmtree(out / _EARLIER_AUDIT, ignore_errors=True)
        (out / _AUDIT).rename(out / _EARLIER_AUDIT)
    if not resume and _is_unfinished_save(out / "latest"):
        shutil.rmtree(out / "latest")
    before = _outputs(out)
    refused = False
    try:
        yield
    except (UserError, OSError):
        refused = True
        raise
    finally:
        with suppress(UserError, OSError):  # this must not hide why the command ended
            # A resumed run that is merely stopped keeps its new settings, such as more iterations.
            if _outputs(out) == before and (refused or not resume):
                _restore(record, earlier)
                if (out / _EARLIER_AUDIT).exists() and not resume:
                    (out / _EARLIER_AUDIT).rename(out / _AUDIT)
            shutil.rmtree(out / _EARLIER_AUDIT, ignore_errors=True)


def _outputs(out: Path) -> dict[str, int]:
    """When each output last changed. A save renames a file into its folder, which changes that folder's time."""
    entries = [entry for entry in out.iterdir() if entry.name != CONFIG and not entry.name.startswith(".")]
    return {entry.name: entry.lstat().st_mtime_ns for entry in entries}


def _restore(record: Path, earlier: tuple[bytes, os.stat_result] | None) -> None:
    if earlier is None:
        record.unlink(missing_ok=True)
        return
    content, status = earlier
    if record.read_bytes() != content:
        with atomic(record) as scratch:
            scratch.write_bytes(content)
        os.utime(record, ns=(status.st_atime_ns, status.st_mtime_ns))
