"""What `scripts/bench-release` runs. Two trees' simulators take turns, a chunk of the expert's actions at a time."""

import multiprocessing
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

TASKS = [f"libero_{suite}/0" for suite in ("spatial", "object", "goal", "10", "90")]
PLACEMENTS = range(1, 6)
CHUNK = 8
MAX_STEPS = 160
ROWS = 256


@cache
def env_of(task, has_cameras):
    from vla_rl.sim.env import LiberoEnv

    return LiberoEnv(1, [task], ("agentview", "wrist") if has_cameras else (), 256, threads=1)


def seconds(function, *arguments, **options):
    began = time.process_time()
    function(*arguments, **options)
    return time.process_time() - began


def expert_actions(task, placement):
    from vla_rl.rollout import collect
    from vla_rl.sim.expert import ScriptedExpert
    from vla_rl.types import EpisodeSpec

    (episode,) = collect(env_of(task, False), ScriptedExpert(), [EpisodeSpec(0, 0, placement=placement)])
    return episode.executed[:-1][:MAX_STEPS]  # short of success, after which a row holds still


def time_resets(task, placement):
    """To a placement that has not been settled before, and to one that has."""
    new = seconds(env_of(task, True).reset, options={"placement": 1000 + placement})
    env_of(task, False).reset(options={"placement": placement})
    return new, seconds(env_of(task, True).reset, options={"placement": placement})


def time_chunk(task, chunk):
    """Single steps with no cameras; and the frames, as what a last step costs more with them."""
    blind, seeing = env_of(task, False), env_of(task, True)
    steps = [seconds(blind.step, action[None]) for action in chunk]
    seeing.step(chunk[None, :-1])
    return sum(steps), seconds(seeing.step, chunk[None, -1]) - steps[-1]


def megabytes_a_row():
    from vla_rl.sim.env import LiberoEnv

    peaks = []
    for rows in (ROWS, 2 * ROWS):
        env = LiberoEnv(rows, TASKS[:1], threads=1)
        env.reset(options={"placement": 0})
        del env
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    return (peaks[1] - peaks[0]) / ROWS


def use_tree(tree):
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    sys.path.insert(0, tree)


def main(earlier):
    context = multiprocessing.get_context("spawn")
    trees = (earlier, str(Path(__file__).parents[1]))
    workers = [ProcessPoolExecutor(1, context, use_tree, (tree,)) for tree in trees]

    def in_turn(function, *arguments):
        return np.array([worker.submit(function, *arguments).result() for worker in workers])

    print(f"The earlier tree's CPU time over this one's: median and range of {len(PLACEMENTS)} episodes")
    for task in TASKS:
        ratios = []
        for placement in (0, *PLACEMENTS):  # the first only warms both up
            actions = workers[1].submit(expert_actions, task, placement).result()
            resets = in_turn(time_resets, task, placement)
            chunks = actions[: len(actions) // CHUNK * CHUNK].reshape(-1, CHUNK, 7)
            then, now = np.hstack([sum(in_turn(time_chunk, task, chunk) for chunk in chunks), resets])
            ratios.append(then / now)
        for case, own in zip(("step", "frames", "new reset", "settled reset"), np.transpose(ratios[1:]), strict=True):
            print(f"{task:17} {case:14} {np.median(own):.2f} ({own.min():.2f} to {own.max():.2f})", flush=True)
    print("MB for a row with two 256 px cameras, then and now: {:.2f}, {:.2f}".format(*in_turn(megabytes_a_row)))


if __name__ == "__main__":
    main(sys.argv[1])
