"""`vla-rl bench env.engine=warp`: one device against the official simulator on every core, in wall-clock time."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from vla_rl.rollout import collect
from vla_rl.sim._assets import ensure_assets
from vla_rl.sim._bundle import usable_cores
from vla_rl.sim._worker import Worker
from vla_rl.sim.env import LiberoEnv, _check_memory
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.sim.tasks import Task
from vla_rl.types import EpisodeSpec

CASES = {"drawn_every_step": 1, "drawn_once_in_8": 8}
_CAMERAS, _STEPS, _PLACEMENTS = ("agentview", "wrist"), 48, 8


def time_task(task: Task, settings: dict[str, Any], repeats: int, advance: Callable) -> dict[str, Any]:
    """For each case, pairs of control steps a second: official, ours. Both replay the expert as far as its grasp."""
    size, cores = settings["image_size"], usable_cores()
    with ExitStack() as stack, ThreadPoolExecutor(cores) as pool:
        ours = stack.enter_context(closing(LiberoEnv(tasks=[task.name], engine="warp", **settings)))
        _check_memory(cores, 1, len(_CAMERAS), size, "official", "opengl", None)
        with closing(LiberoEnv(_PLACEMENTS, [task.name], ())) as blind:
            episodes = collect(blind, ScriptedExpert(), [EpisodeSpec(0, 0, placement=k) for k in range(_PLACEMENTS)])
        steps = max(min(_STEPS, *(len(episode.executed) - 1 for episode in episodes)) // 8, 1) * 8
        actions = np.array([np.resize(episode.executed, (steps, 7)) for episode in episodes])
        officials = [
            stack.enter_context(closing(Worker("vla_rl.sim._timing:TimedOfficial", ensure_assets(), _CAMERAS, size)))
            for _ in range(cores)
        ]

        def official(length: int, chunk: int) -> float:
            def reset(core: int) -> None:
                officials[core].call("time_reset", task, blind._episodes[core % _PLACEMENTS])

            def play(core: int) -> None:
                for part in actions[core % _PLACEMENTS, :length].reshape(-1, chunk, 7):
                    officials[core].call("time_steps", part, False)

            list(pool.map(reset, range(cores)))
            began = time.perf_counter()
            list(pool.map(play, range(cores)))
            return cores * length / (time.perf_counter() - began)

        def warp(length: int, chunk: int) -> float:
            rows = np.arange(ours.num_envs) % _PLACEMENTS
            ours.reset(options={"placement": rows})
            parts = np.split(actions[rows, :length], length // chunk, 1)
            began = time.perf_counter()
            ran = sum(ours.step(part)[4]["steps"].sum() for part in parts)  # a step waits for its frames
            return float(ran / (time.perf_counter() - began))

        official(1, 1), warp(1, 1)  # compiles, and captures the graph
        rates: dict[str, list] = {case: [] for case in CASES}
        for _ in range(repeats):
            for case, chunk in CASES.items():
                rates[case].append((official(steps, chunk), warp(steps, chunk)))
            advance(task.name)
        return {"rates": rates, "opengl_device": officials[0].call("opengl_device")}
