"""What every command's output folder has in common."""

import os
import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from vla_rl._support.errors import UserError
from vla_rl._support.files import write_json
from vla_rl._support.ranks import leads

RESULT_FORMAT = 1
CONFIG = "config.yaml"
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
    if out.is_file():
        raise UserError(f"{out} is a file. Give a new folder as out=.")
    if out.is_dir() and any(entry.name not in allowed and not entry.name.startswith(".") for entry in out.iterdir()):
        hint = ", or add resume=true to go on with it" if (out / "latest").is_dir() else ""
        raise UserError(f"{out} is not empty, and nothing is ever overwritten. Give a new folder as out={hint}.")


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
