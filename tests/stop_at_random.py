"""Stop each long command at random moments by SIGTERM and SIGKILL, and compare its files with an unbroken run's.

    python tests/stop_at_random.py FOLDER [--rounds N] [--seed N] [COMMAND ...]

Each start is a process of its own, with the same words. It is forked after the slow imports, so that the signals fall
in the work. Snapshots are taken, and videos closed, far more often than usual, so that signals fall in those too.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

STORED = Path(__file__).parent / "released" / "stored"
SHORT = "env.max_steps=32 env.num_envs=2"
COMMANDS = {
    "demos": f"demos policy=cloned rollouts=true episodes=7 {SHORT}",
    "sft": "sft data=demos policy=cloned steps=60 batch_size=4",
    "eval": f"eval policy=cloned compare=scripted greedy=false episodes=5 {SHORT}",
    "train": "train policy=cloned algorithm=grpo algorithm.groups=1 algorithm.group_size=2 reward=stage iterations=3 "
    f"patience=null episodes=3 validation_episodes=1 {SHORT}",
    "off-policy": "train policy=cloned algorithm=off_policy algorithm.episodes=2 algorithm.warmup=2 reward=stage "
    f"iterations=3 restarts=0.5 episodes=3 validation_episodes=1 {SHORT}",
    "critic": "critic policy=cloned data=demos steps=60",
    "fit": "progress fit data=demos steps=40 image_size=32",
    "score": "progress score data=demos model=counter frames=16",
    "curate": "progress curate data=demos model=truth frames=16 keep=0.5",
    "bench": "progress bench data=demos model=counter,truth",
    "audit": "progress audit data=demos model=counter frames=8",
    "inspect": "inspect data=demos",
    "export": "export data=demos",
}
SLOW_IMPORTS = (
    *("pandas", "matplotlib.figure", "scipy.stats", "torch._dynamo", "transformers.modeling_utils"),
    *("vla_rl.cli", "vla_rl.assess", "vla_rl.critic", "vla_rl.data_sets", "vla_rl.demos", "vla_rl.sft", "vla_rl.train"),
)
TIMED_FILES = ("config.yaml", "report.html", "resources.json", "latest/policy.safetensors")
MAX_STOPS = 8  # in one run


def outputs(out):
    """Each file's bytes, but for timings."""

    def untimed(entries):
        return {key: value for key, value in entries.items() if key != "seconds"}

    found = {str(path.relative_to(out)): path.read_bytes() for path in Path(out).rglob("*") if path.is_file()}
    found["result.json"] = json.loads(found["result.json"], object_hook=untimed)
    found["metrics.jsonl"] = [untimed(json.loads(row)) for row in found.get("metrics.jsonl", b"").splitlines()]
    return {name: content for name, content in found.items() if name not in TIMED_FILES and not name.endswith(".lock")}


def run_here(words, out):
    from vla_rl._nn import snapshots
    from vla_rl.cli import main
    from vla_rl.demos import _dataset

    snapshots._SECONDS = 0.1
    snapshots._WORK_PER_SAVE = 1
    _dataset._EPISODES_A_FILE = 2
    with open(f"{out}.log", "a") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    sys.exit(main([*words, "resume=true", f"out={out}"]))


def start(words, out, stop=None, after=None):
    """Return the exit status of one start, which gets the signal `stop` if it still runs `after` so many seconds."""
    process = multiprocessing.get_context("fork").Process(target=run_here, args=(words, out))
    process.start()
    process.join(after)
    if process.is_alive():
        os.kill(process.pid, stop)
        process.join()
    return process.exitcode


def run_broken(words, out, seconds, rng, stops):
    """Start a command until it finishes, count its `stops`, and return what went wrong, if anything."""
    for _ in range(MAX_STOPS):
        stop = rng.choice([signal.SIGTERM, signal.SIGKILL])
        status = start(words, out, stop, rng.uniform(0, seconds))
        if status == 0:
            return None
        if status not in (130, -stop):
            return f"exit status {status}"
        stops[stop.name] += 1
    return "its last start failed" if start(words, out) else None


def check(name, rounds, rng):
    """Print how one command bears its stops, and return the number of faults."""
    words = COMMANDS[name].split()
    began = time.monotonic()
    if start(words, f"{name}-whole"):
        sys.exit(f"The unbroken run failed. See {name}-whole.log.")
    seconds = time.monotonic() - began
    unbroken = outputs(f"{name}-whole")
    stops = Counter()
    faults = 0
    for number in range(rounds):
        out = f"{name}-{number}"
        fault = run_broken(words, out, seconds, rng, stops)
        if not fault:
            found = outputs(out)
            fault = ", ".join(file for file in sorted(found | unbroken) if found.get(file) != unbroken.get(file))
        if fault:
            print(f"{out} differs: {fault}")
            faults += 1
    print(f"{name}: {rounds - faults} of {rounds} equal the unbroken run, after {dict(stops)}", flush=True)
    return faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new one, for the runs and their logs")
    parser.add_argument("commands", nargs="*", default=list(COMMANDS), help=", ".join(COMMANDS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    for source in ("demos", "cloned"):
        shutil.copytree(STORED / source, options.folder / source)
    os.chdir(options.folder)
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    generator = random.Random(options.seed)
    sys.exit(sum(check(name, options.rounds, generator) for name in options.commands) > 0)
