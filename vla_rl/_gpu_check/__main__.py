"""Check that training works on this machine's GPU, with random weights and no network.

usage: scripts/gpu-check [out=DIR] [only=NAME,...] [device=auto|cuda|second]

  out     a new folder for result.json and report.md (default: runs/gpu-check-TIME)
  only    some of the checks, such as oft, speed or oft.speed (default: all)
  device  auto takes the GPU, or else runs small models on a second device that the CPU stands in for

The exit status is 1 if a check fails. docs/gpu.md describes each check.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from vla_rl._gpu_check import plan, report
from vla_rl._output.runs import check_unused, write_result
from vla_rl._support.errors import UserError, check_choice
from vla_rl._support.files import explain, write_text

_CHECKOUT = Path(__file__).parents[2]
# These checks need an environment of their own. Where it has not been set up, they say so from the present one.
_ENVIRONMENTS = {"warp": ".venv-warp", **dict.fromkeys(plan.LEROBOT_MODELS, ".venv-lerobot")}


def main(words: list[str]) -> int:
    """Run the command, and return its exit status."""
    if "--help" in words or "-h" in words:
        print(f"{__doc__}\nModels: {', '.join(plan.MODELS)}\nChecks of each: {', '.join(plan.MODEL_CHECKS)}")
        print("Other checks: device, ranks, warp")
        return 0
    try:
        return _run(**_parse(words))
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2


def _parse(words: list[str]) -> dict[str, str]:
    settings = {"out": time.strftime("runs/gpu-check-%Y%m%d-%H%M%S"), "only": "", "device": "auto"}
    for word in words:
        key, _, value = word.partition("=")
        check_choice("key", key, settings)
        if not value:
            raise UserError(f"{key} needs a value, as in {key}=VALUE.")
        settings[key] = value
    check_choice("device", settings["device"], ("auto", "cuda", "second"))
    return settings


def _run(out: str, only: str, device: str) -> int:
    names = plan.select(["device", *only.split(",")] if only else [])
    folder = Path(os.path.expanduser(out))
    try:
        check_unused(folder)
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise explain(error, folder) from None

    began = time.perf_counter()
    checks: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(prefix="vla-rl-gpu-check-") as scratch:
        try:
            for python, group in itertools.groupby(names, _python_for):
                _run_in_workers(python, Path(scratch), device, list(group), checks)
        except KeyboardInterrupt:  # a check that hangs is worth a report too
            checks.update(_read_outcomes(Path(scratch), names))
    unfinished = [name for name in names if name not in checks]
    for name in unfinished:
        checks[name] = {"passed": None, "detail": "The run was stopped first.", "seconds": 0.0}
    result = {"checks": checks, "seconds": time.perf_counter() - began, "commit": _commit()}
    write_text(folder / "report.md", report.markdown(write_result(folder, "gpu-check", result)))
    print(f"\n{report.summary(checks)}. To report a bug, attach {folder / 'report.md'}.")
    if unfinished:
        return 130
    return 1 if any(entry["passed"] is False for entry in checks.values()) else 0


def _python_for(name: str) -> str:
    subject = name.partition(".")[0]
    if subject not in _ENVIRONMENTS:
        return sys.executable
    python = _CHECKOUT / _ENVIRONMENTS[subject] / "bin" / "python"
    return str(python) if python.exists() else sys.executable


def _run_in_workers(python: str, scratch: Path, device: str, waiting: list[str], checks: dict[str, Any]) -> None:
    """Add an entry to `checks` for each name. One worker runs them all, unless a check ends it."""
    while waiting:
        shutil.rmtree(report.outcome_folder(scratch), ignore_errors=True)
        log = scratch / "worker.log"
        with log.open("wb") as stderr:  # reading a pipe would put off a Ctrl-C that arrives together with output
            worker = subprocess.run(
                [python, "-P", "-m", "vla_rl._gpu_check.worker", str(scratch), device, *waiting],
                env={**os.environ, "HF_HUB_OFFLINE": "1"},
                stdin=subprocess.DEVNULL,
                stderr=stderr,
            )
        checks.update(_read_outcomes(scratch, waiting))
        unfinished = [name for name in waiting if name not in checks]
        if not report.outcome_folder(scratch).exists():  # it never started, and another would fail in the same way
            crashed = unfinished
        elif worker.returncode != 0:
            crashed = unfinished[:1]
        else:
            crashed = []
        for name in crashed:
            checks[name] = _crash(worker.returncode, log.read_text(errors="replace"))
            print(report.line(name, checks[name]), flush=True)
        waiting = unfinished[len(crashed) :]


def _read_outcomes(scratch: Path, names: list[str]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so such a figure becomes null."""
    files = {name: report.outcome_folder(scratch) / f"{name}.json" for name in names}
    written = {name: file.read_text() for name, file in files.items() if file.exists()}
    return {name: json.loads(text, parse_constant=lambda _: None) for name, text in written.items()}


def _crash(status: int, stderr: str) -> dict[str, Any]:
    last_line = stderr.strip().rpartition("\n")[2][:200]
    detail = f"its process ended with status {status}. {last_line}"
    return {"passed": False, "detail": detail, "seconds": 0.0, "traceback": stderr[-8000:]}


def _commit() -> str | None:
    command = ["git", "-C", str(_CHECKOUT), "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
