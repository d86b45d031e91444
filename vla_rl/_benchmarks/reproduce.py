"""What `scripts/quickstart` and `scripts/reproduce` call."""

import shlex
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

from vla_rl._benchmarks import (
    _arms,
    _changed_scenes,
    _data_experiments,
    _few_demos,
    _learning_experiments,
    _libero_progress,
    _methods,
    _process_rewards,
    _real_pairs,
    _shipped,
)
from vla_rl._benchmarks._seeds import pool, write_report
from vla_rl._benchmarks._stages import STANDARD_SUITES, Result
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._settings.fields import MAX_SEED
from vla_rl._support.console import say
from vla_rl._support.errors import UserError, check_choice
from vla_rl._support.files import explain, write_text
from vla_rl._support.stats import describe
from vla_rl.cli import dump_config, split_names

_EXPERIMENTS: dict[str, Callable[[Path, int], Result]] = {
    "quickstart": partial(_learning_experiments.recover, recipe="quickstart_off_policy", demos=30, steps=1000),
    "grpo": partial(_learning_experiments.recover_and_confirm, recipe="quickstart"),
    "ppo": partial(_learning_experiments.recover_and_confirm, recipe="quickstart_ppo"),
    "off-policy": _changed_scenes.off_policy,
    "on-policy": _changed_scenes.on_policy,
    "scattered": _changed_scenes.scattered,
    "libero-reward": _changed_scenes.libero_reward,
    "distillation": _changed_scenes.distillation,
    "steering-scenes": _changed_scenes.steering,
    "methods": _methods.methods,
    "preferences": _methods.preferences,
    "mini-libero": _shipped.mini_libero,
    "few-demos": partial(_few_demos.few_demos, suite="libero_spatial"),
    "few-demos-goal": partial(_few_demos.few_demos, suite="libero_goal"),
    "libero-progress": _libero_progress.libero_progress,
    "expert": _data_experiments.expert,
    "expert-current": _data_experiments.expert,  # scripts/reproduce runs this one in the current tier
    "progress": _data_experiments.progress,
    "real-pairs": _real_pairs.real_pairs,
    "curation": _data_experiments.curation,
    "process-rewards": _process_rewards.process_rewards,
    "steering": _learning_experiments.steering,
    "several-tasks": _learning_experiments.several_tasks,
    "cost-limit": _learning_experiments.cost_limit,
    "flow": _learning_experiments.flow,
    "vlm": _learning_experiments.vlm,
    "vlm-off-policy": _changed_scenes.pretrained_vlm,
    "arm": _arms.over_ros,
    "so101": _arms.so101,
}
# Comparisons of two engines, by the module whose `parity` runs them.
_COMPARISONS = {"parity": "vla_rl._benchmarks._parity", "warp": "vla_rl._benchmarks._warp_parity"}
# Of a score, these stay in its stage's own result.
_DETAILS = ("format", "command", "tasks", "outcomes", "protocol", "versions", "hardware", "takes", "checks")


def main(argv: list[str]) -> int:
    """Run the experiment that the words name, and return the exit status."""
    if not argv or {"--help", "-h"} & set(argv):
        names = [name for name in [*_EXPERIMENTS, *_COMPARISONS] if name != "quickstart"]
        print("Usage: scripts/quickstart [seed=N] [out=DIR]")
        print(f"       scripts/reproduce {'|'.join(names)} [seed=N,...] [out=DIR]")
        print("Example: scripts/reproduce parity tasks=libero_goal out=runs/parity")
        return 0 if argv else 2
    try:
        return _run(argv[0], argv[1:])
    except (UserError, OSError) as error:
        say(f"Error: {explain(error) if isinstance(error, OSError) else error}")
        return 2
    except KeyboardInterrupt:
        return 130


def _run(name: str, words: list[str]) -> int:
    check_choice("experiment", name, [*_EXPERIMENTS, *_COMPARISONS])
    settings = {}
    for word in words:
        key, _, value = word.partition("=")
        check_choice("key", key, ["seed", "out", "tasks"] if name in _COMPARISONS else ["seed", "out"])
        settings[key] = value
    seeds = _seeds(settings.get("seed", "0"), several=name in _EXPERIMENTS)
    out = Path(settings.get("out") or f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}").expanduser()
    config = {"experiment": name, "seed": seeds if len(seeds) > 1 else seeds[0]}

    if name in _EXPERIMENTS:
        _claim(out, config)
        _experiment(name, seeds, out)
        return 0
    usual_tasks = [*STANDARD_SUITES, "libero_90"] if name == "parity" else STANDARD_SUITES
    tasks = split_names(settings.get("tasks", "")) or usual_tasks
    _claim(out, config | {"tasks": tasks})
    return 0 if import_module(_COMPARISONS[name]).parity(out, tasks, seeds[0])["holds"] else 1


def _seeds(text: str, several: bool) -> list[int]:
    given = text.strip("[]").split(",")
    valid = all(seed.isdecimal() and int(seed) <= MAX_SEED for seed in given)
    if not valid or (len(given) > 1 and not several):
        raise UserError(
            f"seed must be a whole number from 0 to {MAX_SEED}, or several as in 0,1,2 (not for a comparison)."
        )
    return list(dict.fromkeys(map(int, given)))


def _claim(out: Path, config: dict) -> None:
    """The folder must be new, or hold this very experiment, unfinished."""
    text = dump_config(config)
    same_experiment = (out / CONFIG).is_file() and (out / CONFIG).read_text() == text
    if not same_experiment or (out / "result.json").exists():
        check_unused(out)
    write_text(out / CONFIG, text)
    say(f"Writing to {out}. If this is stopped, run it again with out={shlex.quote(str(out))} to go on.")


def _experiment(name: str, seeds: list[int], out: Path) -> None:
    folders = {seed: out / f"seed-{seed}" if len(seeds) > 1 else out for seed in seeds}
    results = {seed: _EXPERIMENTS[name](folder, seed) for seed, folder in folders.items()}
    pooled = pool(list(results.values()))
    if not (out / "report.html").exists():  # the quickstart has its training run's own
        write_report(out, name, pooled["arms"])
    for seed, result in results.items():
        arms = {arm: _without_details(score) for arm, score in result["arms"].items()}
        write_result(folders[seed], name, result | {"arms": arms, "seed": seed})
    if len(seeds) > 1:
        write_result(out, name, pooled | {"seed": seeds})

    say("")
    for arm, score in pooled["arms"].items():
        say(f"{arm:18} {describe(score)}")
    if "note" in pooled:
        say(pooled["note"])
    say(f"Report: {out / 'report.html'}")


def _without_details(score: Result) -> Result:
    return {key: value for key, value in score.items() if key not in _DETAILS}


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
