"""The experiments behind the docs' figures, as chains of ordinary commands. The scripts call this module.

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

from vla_rl import _config
from vla_rl._console import say
from vla_rl._errors import UserError, check_choice
from vla_rl._files import explain, read_json, write_text
from vla_rl._runs import CONFIG, check_unused, write_result
from vla_rl._stats import describe

_TASK = "libero_object/0"
_STANDARD_SUITES = ["libero_spatial", "libero_object", "libero_goal", "libero_10"]


def _stage(out: Path, command: str, *words: str) -> dict[str, Any]:
    if not (out / "result.json").exists():
        if any(out.glob("latest/[!.]*")):
            words = ("resume=true",)
        elif out.exists():
            out.rename(out.with_name(f"{out.name}-unfinished-{time.time_ns()}"))
        arguments = [command, *words, f"out={out}"]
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
    return {key: trained[key] for key in ("before", "after", "gain", "protocol", "training_episodes")} | {"arms": arms}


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
    results = {
        suite: _stage(out / suite, "eval", "policy=scripted", f"env.tasks={suite}") for suite in _STANDARD_SUITES
    }
    return {"arms": {name: score for result in results.values() for name, score in result["tasks"].items()}}


_EXPERIMENTS: dict[str, Callable[[Path, int], dict[str, Any]]] = {
    "quickstart": lambda out, seed: _learn(out, seed, "quickstart"),
    "grpo": _confirmed("quickstart"),
    "ppo": _confirmed("quickstart_ppo"),
    "expert": _expert,
}


def _run(name: str, words: list[str]) -> int:
    check_choice("experiment", name, [*_EXPERIMENTS, "parity"])
    settings = {key: value for key, _, value in (word.partition("=") for word in words)}
    for key in settings:
        check_choice("key", key, ["seed", "out", *["tasks"] * (name == "parity")])
    if not (seed := settings.get("seed", "0")).isdecimal() or int(seed) >= 2**32:
        raise UserError(f"seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}.")
    out = Path(settings.get("out") or f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}").expanduser()
    tasks = _config.task_list(settings.get("tasks", "")) or [*_STANDARD_SUITES, "libero_90"]
    config = _config.dump({"experiment": name, "seed": int(seed)} | ({"tasks": tasks} if name == "parity" else {}))
    if (out / "result.json").exists() or not (out / CONFIG).is_file() or (out / CONFIG).read_text() != config:
        check_unused(out)
    write_text(out / CONFIG, config)
    say(f"Writing to {out}. If this is stopped, run it again with out={shlex.quote(str(out))} to go on.")

    if name == "parity":
        from vla_rl._parity import parity

        return 0 if parity(out, tasks, int(seed))["holds"] else 1
    result = _EXPERIMENTS[name](out, int(seed))
    result["arms"] = {
        arm: {key: score[key] for key in ("successes", "episodes", "rate", "interval")}
        for arm, score in result["arms"].items()
    }
    write_result(out, name, result | {"seed": int(seed)})
    say("\n" + "\n".join(f"{arm:18} {describe(score)}" for arm, score in result["arms"].items()))
    if "protocol" in result:
        say("Only cloned-unshifted is a LIBERO score; the others are on the shifted scene.")
        say(f"Report: {out / 'report.html'}")
    return 0


def main(argv: list[str]) -> int:
    if not argv or {"--help", "-h"} & set(argv):
        print("Usage: scripts/quickstart [seed=N] [out=DIR]")
        print("       scripts/reproduce grpo|ppo|expert|parity [seed=N] [out=DIR]")
        print("Example: scripts/reproduce parity tasks=libero_goal out=runs/parity")
        return 0 if argv else 2
    try:
        return _run(argv[0], argv[1:])
    except (UserError, OSError) as error:
        say(f"Error: {explain(error) if isinstance(error, OSError) else error}")
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
