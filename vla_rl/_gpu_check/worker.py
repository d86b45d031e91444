"""The process that runs checks: `python -m vla_rl._gpu_check.worker SCRATCH DEVICE CHECK...`.

Each outcome goes into a file of its own, so a crash loses only the check that caused it.
"""

import faulthandler
import functools
import json
import sys
import time
import traceback
from pathlib import Path

import torch

from vla_rl._gpu_check import hardware
from vla_rl._gpu_check.models import Model
from vla_rl._gpu_check.plan import MODELS, Outcome, Unavailable
from vla_rl._gpu_check.policy_checks import PolicyChecks
from vla_rl._gpu_check.ranks import check_ranks
from vla_rl._gpu_check.report import line, outcome_folder
from vla_rl._gpu_check.warp import check_warp
from vla_rl._support.files import write_text

_HUNG_SECONDS = 600


def run_check(name: str, scratch: Path, device: torch.device) -> Outcome:
    """Run one of `plan.CHECKS`. An exception is a failure."""
    subject, _, check = name.partition(".")
    try:
        if subject in MODELS:
            return getattr(_policy_checks(subject, scratch, device), check)()
        _policy_checks.cache_clear()
        hardware.release_memory()
        if subject == "ranks":
            return check_ranks(scratch, device)
        return check_warp(device) if subject == "warp" else hardware.check_device(device)
    except Unavailable as reason:
        return Outcome(None, str(reason))
    except Exception as error:
        cause = str(error).partition("\n")[0]
        return Outcome(False, f"{type(error).__name__}: {cause}", {"traceback": traceback.format_exc()})


def main(scratch: Path, device_name: str, names: list[str]) -> None:
    """Run these checks in order, and stop early if one leaves the device unusable."""
    faulthandler.enable()
    device = hardware.choose_device(device_name)
    outcome_folder(scratch).mkdir()
    for name in names:
        faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
        began = time.perf_counter()
        outcome = run_check(name, scratch, device)
        seconds = time.perf_counter() - began
        entry = {"passed": outcome.passed, "detail": outcome.detail, "seconds": seconds, **outcome.figures}
        write_text(outcome_folder(scratch) / f"{name}.json", json.dumps(entry))
        print(line(name, entry), flush=True)
        if not _recover(device):
            return


@functools.lru_cache(maxsize=1)  # so that the device holds one model at a time
def _policy_checks(model: str, scratch: Path, device: torch.device) -> PolicyChecks:
    return PolicyChecks(Model(model, scratch, full_size=device.type == "cuda"), device)


def _recover(device: torch.device) -> bool:
    """Free what a check left behind. After an illegal access, CUDA refuses everything until the process ends."""
    try:
        if device.type == "cuda":
            hardware.release_memory()
            torch.cuda.synchronize(device)
    except (RuntimeError, AssertionError):
        return False
    return True


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
