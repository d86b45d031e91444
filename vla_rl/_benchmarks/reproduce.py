"""What `scripts/quickstart` and `scripts/reproduce` call."""

import shlex
import sys
import time
from importlib import import_module
from pathlib import Path

from vla_rl._benchmarks._experiments import EXPERIMENTS, STANDARD_SUITES
from vla_rl._benchmarks._seeds import pool, write_report
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._support.console import say
from vla_rl._support.errors import UserError, check_choice
from vla_rl._support.files import explain, write_text
from vla_rl._support.stats import describe
from vla_rl.cli import _config

_COMPARISONS = {"parity": "vla_rl._benchmarks._parity", "warp": "vla_rl._benchmarks._warp_parity"}
_DETAILS = (
    "format",
    "command",
    "tasks",
    "outcomes",
    "protocol",
    "versions",
    "hardware",
    "takes",
    "checks",
)  # in the stages' results


def _run(name: str, words: list[str]) -> int:
    check_choice("experiment", name, [*EXPERIMENTS, *_COMPARISONS])
    compares = name in _COMPARISONS
    settings = {key: value for key, _, value in (word.partition("=") for word in words)}
    for key in settings:
        check_choice("key", key, ["seed", "out", *["tasks"] * compares])
    given = settings.get("seed", "0").strip("[]").split(",")
    if not all(seed.isdecimal() and int(seed) < 2**32 for seed in given) or (compares and len(given) > 1):
        raise UserError(
            f"seed must be a whole number from 0 to {2**32 - 1}, or several as in 0,1,2 (not for a comparison)."
        )
    seeds = list(dict.fromkeys(map(int, given)))
    seed = seeds if len(seeds) > 1 else seeds[0]
    out = Path(settings.get("out") or f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}").expanduser()
    tasks = _config.task_list(settings.get("tasks", "")) or [*STANDARD_SUITES, *["libero_90"] * (name == "parity")]
    config = _config.dump({"experiment": name, "seed": seed} | ({"tasks": tasks} if compares else {}))
    if (out / "result.json").exists() or not (out / CONFIG).is_file() or (out / CONFIG).read_text() != config:
        check_unused(out)
    write_text(out / CONFIG, config)
    say(f"Writing to {out}. If this is stopped, run it again with out={shlex.quote(str(out))} to go on.")

    if compares:
        return 0 if import_module(_COMPARISONS[name]).parity(out, tasks, seeds[0])["holds"] else 1
    folders = [out / f"seed-{each}" for each in seeds] if len(seeds) > 1 else [out]
    results = [EXPERIMENTS[name](folder, each) for folder, each in zip(folders, seeds, strict=True)]
    result = pool(results)
    if not (out / "report.html").exists():  # the quickstart has its training run's own
        write_report(out, name, result["arms"])
    for folder, each, own in zip(folders, seeds, results, strict=True):
        arms = {arm: {key: score[key] for key in score if key not in _DETAILS} for arm, score in own["arms"].items()}
        write_result(folder, name, own | {"arms": arms, "seed": each})
    if len(seeds) > 1:
        write_result(out, name, result | {"seed": seeds})
    say("\n" + "\n".join(f"{arm:18} {describe(score)}" for arm, score in result["arms"].items()))
    if "note" in result:
        say(result["note"])
    if (out / "report.html").exists():
        say(f"Report: {out / 'report.html'}")
    return 0


def main(argv: list[str]) -> int:
    if not argv or {"--help", "-h"} & set(argv):
        print("Usage: scripts/quickstart [seed=N] [out=DIR]")
        print(f"       scripts/reproduce {'|'.join([*EXPERIMENTS, *_COMPARISONS][1:])} [seed=N,...] [out=DIR]")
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
