"""The experiments behind the docs' figures, as chains of ordinary commands.

A stopped experiment goes on from its last finished stage when it is started again with the same folder.
"""

import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._console import say
from vla_rl._files import read_json
from vla_rl._stats import tally

STANDARD_SUITES = ["libero_spatial", "libero_object", "libero_goal", "libero_10"]
_TASK = "libero_object/0"
_PROGRESS_TASKS = [_TASK, "libero_spatial/2", "libero_goal/0", "libero_goal/1", "libero_goal/7"]


def _stage(out: Path, command: str, *words: str) -> dict[str, Any]:
    if not (out / "result.json").exists():
        if any(out.glob("latest/[!.]*")):
            words = ("resume=true",)
        elif out.exists():
            out.rename(out.with_name(f"{out.name}-unfinished-{time.time_ns()}"))
        arguments = [*command.split(), *words, f"out={out}"]
        say(f"\n$ vla-rl {shlex.join(arguments)}")
        if code := subprocess.Popen([sys.executable, "-P", "-m", "vla_rl", *arguments]).wait():
            raise SystemExit(code)
    return read_json(out / "result.json", "Delete its folder.")


def _learn(out: Path, seed: int, recipe: str) -> dict[str, Any]:
    """Clone on the usual scene, move the basket, and recover by RL with no new demonstrations."""
    _stage(out / "demos", "demos", f"env.tasks={_TASK}", "episodes=50", f"seed={seed}")
    _stage(out / "cloned", "sft", f"data={out / 'demos'}", "steps=2000", f"seed={seed}")
    unshifted = _stage(out / "cloned-unshifted", "eval", f"policy={out / 'cloned'}")
    trained = _stage(out / "rl", "train", f"recipe={recipe}", f"policy={out / 'cloned'}", f"seed={seed}")
    shutil.copytree(out / "rl" / "checkpoint", out / "checkpoint", dirs_exist_ok=True)
    shutil.copy(out / "rl" / "report.html", out)
    arms = {"cloned-unshifted": unshifted, "before": trained["before"], "after": trained["after"]}
    kept = {key: trained[key] for key in ("before", "after", "gain", "protocol", "training_episodes")}
    return kept | {
        "arms": arms,
        "note": "Only cloned-unshifted is a LIBERO score; the others are on the shifted scene.",
    }


def _confirmed(recipe: str) -> Callable[[Path, int], dict[str, Any]]:
    def experiment(out: Path, seed: int) -> dict[str, Any]:
        from vla_rl.sim._render.egl import select_device

        select_device()  # the last stage needs OpenGL: say so now, not in ten minutes
        result = _learn(out, seed, recipe)
        policy = f"policy={out / 'rl'}"
        result["arms"]["after-official"] = _stage(
            out / "official", "eval", policy, "setting=trained", "env.engine=official"
        )
        return result

    return experiment


def _expert(out: Path, seed: int) -> dict[str, Any]:
    """The expert is deterministic and the starts are fixed, so the seed plays no part."""
    results = {suite: _stage(out / suite, "eval", "policy=scripted", f"env.tasks={suite}") for suite in STANDARD_SUITES}
    return {"arms": {name: score for result in results.values() for name, score in result["tasks"].items()}}


def _progress(out: Path, seed: int) -> dict[str, Any]:
    """Fit a critic on five tasks, and audit it on placements that it has not seen."""
    tasks = f"env.tasks={','.join(_PROGRESS_TASKS)}"
    _stage(out / "demos", "demos", tasks, "episodes=20", "mistakes=20", f"seed={seed}")
    _stage(out / "critic", "progress fit", f"data={out / 'demos'}", f"seed={seed}")
    audit = _stage(out / "audit", "progress audit", f"model={out / 'critic'}", "episodes=5", f"seed={seed}")
    arms = {kind: tally(np.arange(count["clips"]) < count["called_done"]) for kind, count in audit["kinds"].items()}
    return {"arms": arms, "note": "Each line counts the clips that the critic called done.", "checks": audit["checks"]}


def _curation(out: Path, seed: int) -> dict[str, Any]:
    """Clone a spoiled data set with and without curation. The critic is fitted on other episodes."""
    task, data, common = f"env.tasks={_TASK}", f"data={out / 'spoiled'}", ("steps=1000", f"seed={seed}")
    _stage(out / "trusted", "demos", task, "episodes=5", "mistakes=8", f"seed={2 * seed + 1}")
    _stage(out / "spoiled", "demos", task, "episodes=12", "mistakes=36", f"seed={2 * seed}")
    _stage(out / "critic", "progress fit", f"data={out / 'trusted'}", f"seed={seed}")
    _stage(out / "curation", "progress curate", data, f"model={out / 'critic'}", "frames=24")
    _stage(out / "plain", "sft", data, *common)
    _stage(out / "curated", "sft", data, f"curation={out / 'curation'}", *common)
    score = _stage(out / "scores", "eval", f"policy={out / 'curated'}", f"compare={out / 'plain'}")
    gain = score["compared"].pop("paired")
    return {"arms": {"plain": score.pop("compared"), "curated": score}, "gain": gain}


EXPERIMENTS: dict[str, Callable[[Path, int], dict[str, Any]]] = {
    "quickstart": lambda out, seed: _learn(out, seed, "quickstart"),
    "grpo": _confirmed("quickstart"),
    "ppo": _confirmed("quickstart_ppo"),
    "expert": _expert,
    "progress": _progress,
    "curation": _curation,
}
