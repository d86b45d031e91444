"""`vla-rl bench env.engine=warp`: one device against the official simulator on every core, in wall-clock time."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._benchmarks._figures import Pair, format_range, median_and_range
from vla_rl._output.report import Report
from vla_rl._output.runs import write_result
from vla_rl._settings.commands import BenchSettings
from vla_rl._settings.envs import CAMERAS, LiberoSettings
from vla_rl._support.console import progress, say
from vla_rl.rollout import collect
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.sim.probes import OfficialTimer, ProbedEnv, check_memory, warp_device
from vla_rl.sim.runtime import check_engine, usable_cores
from vla_rl.sim.tasks import Task, resolve_tasks
from vla_rl.types import EpisodeSpec

_CASES = {"drawn_every_step": 1, "drawn_once_in_8": 8}  # the chunk's length
_MAX_STEPS = 48  # about as far as the expert's grasp
_PLACEMENTS = 8


def bench_warp(out: Path, tasks: Sequence[str], settings: dict[str, Any], repeats: int) -> dict[str, Any]:
    """Time each case on each task, write the report, and return the result. `settings` are `LiberoEnv`'s."""
    BenchSettings(repeats=repeats)
    LiberoSettings(engine="warp", **settings)
    check_engine("warp")
    device, is_gpu = warp_device()
    settings = {"num_envs": 1024 if is_gpu else 1, "image_size": 256, **settings}
    resolved = resolve_tasks(tasks)
    result: dict[str, Any] = {"tasks": {}, "repeats": repeats, "device": device, "cores": usable_cores(), **settings}
    rows = []
    with progress("Timing", len(resolved) * repeats) as advance:
        for task in resolved:
            rates: dict[str, list[Pair]] = {case: [] for case in _CASES}
            with ExitStack() as stack:
                timer = _TaskTimer(stack, task, settings)
                for _ in range(repeats):
                    for case, chunk in _CASES.items():
                        rates[case].append(timer.rates(chunk))
                    advance(task.name)
                result["opengl_device"] = timer.opengl_device()
            cases = {case: _summarise(pairs) for case, pairs in rates.items()}
            result["tasks"][task.name] = cases
            for case, figures in cases.items():
                row = [task.name, case.replace("_", " "), *(format_range(each, "{:.4g}") for each in figures.values())]
                say("{:17} {:17} official {}, ours {} steps a second: {} times".format(*row))
                rows.append(row)

    hardware = (
        f"Official: {result['cores']} processes, drawing with {result['opengl_device']}. "
        f"Ours: {result['num_envs']} rows on {device}."
    )
    say(hardware)
    report = Report("Speed of MuJoCo Warp")
    report.paragraph(f"Control steps a second, with two {result['image_size']} px cameras. {hardware}")
    report.table(["Task", "Case", "Official", "Ours", "Speed-up"], rows)
    report.write(out)
    return write_result(out, "bench", result)


class _TaskTimer:
    """The Warp engine, and an official simulator for each core, on the expert's actions. `stack` closes them."""

    def __init__(self, stack: ExitStack, task: Task, settings: dict[str, Any]) -> None:
        size = settings["image_size"]
        cores = usable_cores()
        self._ours = stack.enter_context(closing(LiberoEnv(tasks=[task.name], engine="warp", **settings)))
        check_memory(cores, 1, len(CAMERAS), size, "official")
        with closing(ProbedEnv(_PLACEMENTS, [task.name], ())) as env:
            episodes = collect(env, ScriptedExpert(), [EpisodeSpec(0, 0, placement=k) for k in range(_PLACEMENTS)])
            env.reset(options={"placement": range(_PLACEMENTS)})
            self._starts = [env.start_of(row) for row in range(_PLACEMENTS)]
        before_success = min(len(episode.executed) for episode in episodes) - 1
        steps = max(min(_MAX_STEPS, before_success) // 8, 1) * 8
        self._actions = np.array([np.resize(episode.executed, (steps, 7)) for episode in episodes])
        self._officials = [stack.enter_context(closing(OfficialTimer(CAMERAS, size))) for _ in range(cores)]
        self._pool = stack.enter_context(ThreadPoolExecutor(cores))
        # One step of each compiles the kernels, and captures the graph.
        self._official_rate(self._actions[:, :1], chunk=1)
        self._our_rate(self._actions[:, :1], chunk=1)

    def rates(self, chunk: int) -> Pair:
        """Return control steps a second, when frames are drawn after each `chunk` steps."""
        return Pair(self._official_rate(self._actions, chunk), self._our_rate(self._actions, chunk))

    def opengl_device(self) -> str:
        """Return the name of what draws the official frames."""
        return self._officials[0].opengl_device()

    def _official_rate(self, actions: np.ndarray, chunk: int) -> float:
        def reset(core: int) -> None:
            self._officials[core].reset(self._starts[core % _PLACEMENTS])

        def play(core: int) -> None:
            for part in actions[core % _PLACEMENTS].reshape(-1, chunk, 7):
                self._officials[core].step(part)

        cores = range(len(self._officials))
        list(self._pool.map(reset, cores))
        began = time.perf_counter()
        list(self._pool.map(play, cores))
        return len(cores) * actions.shape[1] / (time.perf_counter() - began)

    def _our_rate(self, actions: np.ndarray, chunk: int) -> float:
        placements = np.arange(self._ours.num_envs) % _PLACEMENTS
        self._ours.reset(options={"placement": placements})
        parts = np.split(actions[placements], actions.shape[1] // chunk, axis=1)
        steps = 0
        began = time.perf_counter()
        for part in parts:
            *_, info = self._ours.step(part)  # it waits for its frames
            steps += info["steps"].sum()
        return float(steps / (time.perf_counter() - began))


def _summarise(rates: list[Pair]) -> dict[str, dict[str, float]]:
    official, ours = np.transpose(rates)
    return {
        "official": median_and_range(official),
        "ours": median_and_range(ours),
        "speedup": median_and_range(ours / official),
    }
