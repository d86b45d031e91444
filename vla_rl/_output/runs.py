"""What every command's output folder has in common."""

import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from vla_rl._support.errors import UserError
from vla_rl._support.files import exclusive, read_json, write_json
from vla_rl._support.ranks import leads

RESULT_FORMAT = 1
CONFIG = "config.yaml"
UNFINISHED = "unfinished"  # the folder of a run's journal
_PACKAGES = (
    "vla-rl",
    "mujoco",
    "mujoco-warp",
    "mani-skill",
    "robosuite",
    "hf-libero",
    "numba",
    "numpy",
    "torch",
    "gymnasium",
    "transformers",
    "lerobot",
)


def check_unused(out: Path, *allowed: str) -> None:
    """Refuse `out` unless it is new, or holds only hidden files and those that are named in `allowed`."""
    if not leads():  # by now the first rank may have written here
        return
    _check_is_no_file(out)
    if out.is_dir() and any(entry.name not in allowed and not entry.name.startswith(".") for entry in out.iterdir()):
        hint = ", or add resume=true to go on with it" if has_saved_work(out) else ""
        raise UserError(f"{out} is not empty, and nothing is ever overwritten. Give a new folder as out={hint}.")


def has_saved_work(out: Path) -> bool:
    """Return whether `out` holds something that `resume=true` goes on from."""
    return (out / UNFINISHED).is_dir() or (out / "latest" / "policy.safetensors").exists()


def finished_result(out: Path, command: str) -> dict[str, Any] | None:
    """Return the result of the run of `command` in `out`, if that has nothing left to do."""
    if (out / UNFINISHED).exists() or not (out / "result.json").exists():
        return None
    result = read_json(out / "result.json", "Restore it, or start a new run with another out=.")
    if result.get("command") != command:
        raise UserError(f"{out} is not a run of `vla-rl {command}`. Check out=.")
    return result


@contextmanager
def held(out: Path, lock: str) -> Iterator[None]:
    """Let the first rank hold a lock in `out`. Afterwards its file goes, and so do folders made only for it."""
    with ExitStack() as stack:
        if leads():
            _check_is_no_file(out)
            stack.callback(_remove_if_empty, [folder for folder in (out, *out.parents) if not os.path.lexists(folder)])
            lock_file = out / f".{lock}.lock"
            was_there = lock_file.exists()
            stack.enter_context(exclusive(out / lock, wait=False))
            if not was_there:
                stack.callback(lock_file.unlink, missing_ok=True)
        yield


def versions() -> dict[str, str]:
    """Return the versions of Python, and of those packages that results depend on and that are installed."""
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def hardware() -> str:
    """Return the processor, its cores and the system, in a line."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if "model name" in line:
                processor = line.partition(":")[2].strip()
    return f"{processor}, {os.cpu_count()} cores, {platform.system()}"


def write_result(out: Path, command: str, result: dict[str, Any]) -> dict[str, Any]:
    """Write `out`/result.json, and return what it holds. Call this last: the file marks a finished run."""
    result = {"format": RESULT_FORMAT, "command": command, **result, "versions": versions(), "hardware": hardware()}
    if leads():
        write_json(out / "result.json", result)
    return result


def _check_is_no_file(out: Path) -> None:
    if out.is_file():
        raise UserError(f"{out} is a file. Give a new folder as out=.")


def _remove_if_empty(folders: list[Path]) -> None:
    """Only folders that this command made are given: never a mount point, a link or the working directory."""
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
