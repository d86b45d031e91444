"""The cache folder, and writes that leave either the whole file or nothing."""

import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vla_rl._support.errors import UserError

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_SCRATCH_NAME = re.compile(r"\.[0-9a-f]{8}\..+")


class DiskFull(UserError):
    """A write has failed for want of space, which is no fault of the work in hand."""


def cache_dir() -> Path:
    """Return where assets, scenes and kernels are kept: VLA_RL_CACHE, or the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "vla-rl"
    return Path(os.environ.get("VLA_RL_CACHE") or default).expanduser().absolute()


def explain(error: OSError, path: object = None) -> UserError:
    """Return a failed read or write as a message with its remedy."""
    where = path or error.filename or "a file"
    if error.errno in _DISK_FULL:
        return DiskFull(f"The disk is full while writing {where}. Free space, or move out= or VLA_RL_CACHE.")
    return UserError(f"Cannot use {where}: {error.strerror or error}. Check the path and its permissions.")


@contextmanager
def plain_if_full(folder: Path) -> Iterator[None]:
    """Turn a full disk into its message, whichever library in the block was writing to `folder`."""
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_FULL:
            raise explain(error, error.filename or folder) from error
        raise


def scratch_path(path: Path) -> Path:
    """Return a hidden name beside `path` that no other process takes."""
    return path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")


def remove_scratch(folder: Path) -> None:
    """Delete what killed saves have left in a run's folder. No other process may be writing there."""
    for parent, folders, files in os.walk(folder):
        for name in filter(_SCRATCH_NAME.fullmatch, [*folders, *files]):
            _remove(Path(parent, name))
        folders[:] = [name for name in folders if not name.startswith(".")]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, and move it there if the block succeeds. A folder must be new."""
    scratch = scratch_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        if scratch.is_file():
            with scratch.open("rb") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise explain(error, path) from error
    finally:
        _remove(scratch)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


@contextmanager
def exclusive(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold the lock for `path`, so that one process at a time fills it."""
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=wait)
    except Timeout:
        raise UserError(f"Another process is writing {path.parent}. Wait for it, or choose another out=.") from None
    except OSError as error:
        raise explain(error, path.parent) from error
    try:
        yield
    finally:
        lock.release()


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text, atomically. A stray byte of a file's name is escaped, in a way that JSON reads back."""
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    """Write strict JSON, atomically."""
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path, remedy: str) -> dict[str, Any]:
    """Return the object in a JSON file. `remedy` ends the message if it is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())  # from bytes, json detects UTF-16 and a byte-order mark
    except FileNotFoundError:
        raise UserError(f"{path} is missing. {remedy}") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}). {remedy}") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} is damaged (not a JSON object). {remedy}")
    return value
