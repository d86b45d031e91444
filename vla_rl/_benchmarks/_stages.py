"""An experiment is a chain of ordinary commands, called stages.

A stopped experiment goes on from where it was when it is started again with the same folder.
"""

import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from vla_rl._support.console import say
from vla_rl._support.files import atomic, read_json

Result = dict[str, Any]

STANDARD_SUITES = ["libero_spatial", "libero_object", "libero_goal", "libero_10"]
TASK = "libero_object/0"
BASKET_MOVED = "The basket is moved, so these are not LIBERO scores."
WIDE_NOISE = "policy.deviation=0.2"  # the settings of GRPO and PPO in these experiments were chosen with it
EVEN_NOISE = ["algorithm.narrow_to=1", "algorithm.return_steps=3"]  # the methods and the arms were scored with these
DEEP_CLONE = ["policy.network=deep", "policy.width=320", "policy.horizon=5", "learning_rate=1.5e-3", "batch_size=96"]
FROZEN_VLM = ["policy=HuggingFaceTB/SmolVLM-256M-Instruct", "policy.head=gaussian", "policy.freeze_backbone=true"]
_SCRIPTS = Path(__file__).parents[2] / "scripts"


def stage(out: Path, command: str, *words: str) -> Result:
    """Start or resume a command in `out`, unless it has finished there already, and return its result.

    The commands "rehearse" and "so101" are deployments on simulated arms. They alone start again, since a new arm
    would repeat the starts that have been played, or have other ports.
    """
    if not _is_finished(out):
        if command in ("rehearse", "so101") and out.exists():
            out.rename(out.with_name(f"{out.name}-unfinished-{time.time_ns()}"))
        _run(command, [*words, "resume=true", f"out={out}"])
    return _result(out)


def train_further(earlier: Path, out: Path, *words: str) -> Result:
    """Go on with a copy of a finished training run, so that both keep their results. `words` raise its budget."""
    if not out.exists():
        with atomic(out) as scratch:
            shutil.copytree(earlier, scratch, ignore=shutil.ignore_patterns("result.json"))
    return stage(out, "train", *words)


def shared_clone(out: Path, task: str = TASK) -> Path:
    """Clone one policy for every seed, as a paper's checkpoint is: clones differ widely in how far a scene may move."""
    stage(out / "demos", "demos", f"env.tasks={task}", "episodes=30")
    stage(out / "cloned", "sft", f"data={out / 'demos'}", "steps=1000", WIDE_NOISE)
    return out / "cloned"


def read_metrics(run: Path) -> list[Result]:
    """Return the rows that a stage has logged."""
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def _run(command: str, arguments: list[str]) -> None:
    if command == "rehearse":
        program = [str(_SCRIPTS / command)]
        shown = f"scripts/{command}"
    elif command == "so101":
        program = [sys.executable, "-P", "-m", "vla_rl._benchmarks._so101"]
        shown = "python -m vla_rl._benchmarks._so101"
    else:
        program = [sys.executable, "-P", "-m", "vla_rl", *command.split()]
        shown = f"vla-rl {command}"
    say(f"\n$ {shown} {shlex.join(arguments)}")
    status = subprocess.Popen([*program, *arguments]).wait()  # unlike `run`, this lets it save after Ctrl-C
    if status:
        raise SystemExit(status)


def _is_finished(out: Path) -> bool:
    return (out / "result.json").exists() and _result(out).get("finished", True)


def _result(out: Path) -> Result:
    return read_json(out / "result.json", "Delete its folder.")
