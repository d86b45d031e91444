"""`vla-rl bench`: the official simulator against ours, on the expert's actions.

The two take turns a chunk at a time, so that a change in the machine's speed meets both alike.
"""

import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._benchmarks import _warp_speed
from vla_rl._output.report import Report
from vla_rl._output.runs import write_result
from vla_rl._support.console import progress, say
from vla_rl._support.errors import check_count, check_flag
from vla_rl.rollout import collect
from vla_rl.sim._assets import ensure_assets
from vla_rl.sim._bundle import usable_cores
from vla_rl.sim._tier import tier
from vla_rl.sim._worker import Worker
from vla_rl.sim.env import LiberoEnv, _check_engine
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.sim.tasks import Task, resolve_tasks
from vla_rl.types import EpisodeSpec

SUITES_FIRST_TASKS = [f"libero_{suite}/0" for suite in ("spatial", "object", "goal", "10", "90")]
_CHUNK, _MAX_STEPS, _SIZE = 8, 160, 256
_CAMERAS = ("agentview", "wrist")
_CASES = {
    "step": "Control step, no cameras",
    "frames": "Two 256 px frames",
    "chunk_drawn_every_step": "Chunk of 8; official draws every step",
    "chunk_drawn_once": "Chunk of 8; official draws once",
    "reset_settled": "Reset to a start settled before",
    "reset_new": "Reset to a new placement",
}
_FIRST_OBSERVATION = "import sys, gymnasium, vla_rl; gymnasium.make_vec('vla_rl/Libero-v0', tasks=sys.argv[1]).reset()"

Times = dict[str, list[tuple[float, float]]]  # for each case, pairs of CPU seconds: official, ours


def bench(out: Path, tasks: Sequence[str], renderer: str, repeats: int, scaling: bool) -> dict[str, Any]:
    check_count("repeats", repeats, 1, 50)
    check_flag("scaling", scaling)
    result: dict[str, Any] = {"tasks": {}, "repeats": repeats, "renderer": renderer, "tier": tier()}
    rows, resolved = [], resolve_tasks(tasks)
    with progress("Timing", len(resolved) * repeats) as advance:
        for task in resolved:
            runs, result["opengl_device"] = _time_task(task, renderer, repeats, advance)
            result["tasks"][task.name] = cases = {case: _summarise([run[case] for run in runs]) for case in _CASES}
            for case, figures in cases.items():
                times = [f"{figures[side]:.1f} ms" for side in ("official_ms", "ours_ms")]
                rows.append([task.name, _CASES[case], *times, _spread(figures["speedup"], "{:.1f}x")])
                say("{:17} {:38} {:>10} {:>9}  {}".format(*rows[-1]))
    report = Report("Speed")
    report.paragraph(
        f"CPU time on one thread; median and range of {repeats} runs. OpenGL device: {result['opengl_device']}."
    )
    report.table(["Task", "Case", "Official", "Ours", "Speed-up"], rows)
    say(f"The official simulator drew with: {result['opengl_device']}")
    if scaling:
        result["scaling"] = _scaling(max(repeats, 5))
        rows = [[name.replace("_", " "), _spread(figures, "{:.2f}")] for name, figures in result["scaling"].items()]
        say("\n".join(f"{name:45} {text}" for name, text in rows))
        report.heading("Scaling, with two 256 px cameras")
        report.table(["", "Median and range"], rows)
    report.write(out)
    return write_result(out, "bench", result)


def bench_warp(out: Path, tasks: Sequence[str], settings: dict[str, Any], repeats: int) -> dict[str, Any]:
    check_count("repeats", repeats, 1, 50)
    _check_engine("warp", "cpu", settings.get("max_contacts"))
    from vla_rl.sim._warp.engine import device

    settings = {"num_envs": 1024 if device().is_cuda else 1, "image_size": _SIZE} | settings
    result: dict[str, Any] = {"tasks": {}, "repeats": repeats, "device": device().name, "cores": usable_cores()}
    result |= settings
    rows, resolved = [], resolve_tasks(tasks)
    with progress("Timing", len(resolved) * repeats) as advance:
        for task in resolved:
            timed = _warp_speed.time_task(task, settings, repeats, advance)
            result["opengl_device"], result["tasks"][task.name] = timed["opengl_device"], {}
            for case, pairs in timed["rates"].items():
                official, ours = np.transpose(pairs)
                figures = {"official": _range(official), "ours": _range(ours), "speedup": _range(ours / official)}
                result["tasks"][task.name][case] = figures
                rows.append(
                    [task.name, case.replace("_", " "), *(_spread(each, "{:.4g}") for each in figures.values())]
                )
                say("{:17} {:17} official {}, ours {} steps a second: {} times".format(*rows[-1]))
    setting = "Official: {cores} processes, drawing with {opengl_device}. Ours: {num_envs} rows on {device}.".format(
        **result
    )
    say(setting)
    report = Report("Speed of MuJoCo Warp")
    report.paragraph(f"Control steps a second, with two {result['image_size']} px cameras. {setting}")
    report.table(["Task", "Case", "Official", "Ours", "Speed-up"], rows)
    report.write(out)
    return write_result(out, "bench", result)


def bench_policy(
    out: Path, policy: Any, make_env: Callable[..., LiberoEnv], repeats: int, microbatch_size: int | None
) -> dict[str, Any]:
    from vla_rl._benchmarks._iteration import time_iteration  # brings torch

    check_count("repeats", repeats, 1, 50)
    iteration = {name: _range(row) for name, row in time_iteration(policy, make_env, repeats, microbatch_size).items()}
    rows = [[name.replace("_", " "), _spread(figures, "{:.3g}")] for name, figures in iteration.items()]
    say("\n".join(f"{name:30} {text}" for name, text in rows))
    report = Report("One iteration")
    report.paragraph("Wall-clock time for eight decisions in every row, and four epochs of GRPO on them.")
    report.table(["", f"Median and range of {repeats} runs"], rows)
    report.write(out)
    return write_result(out, "bench", {"iteration": iteration, "repeats": repeats, "family": policy.family})


def _time_task(task: Task, renderer: str, repeats: int, advance: Callable) -> tuple[list[Times], str]:
    with ExitStack() as stack:
        blind, seeing = (
            stack.enter_context(closing(LiberoEnv(1, [task.name], cameras, _SIZE, renderer=renderer)))
            for cameras in ((), _CAMERAS)
        )
        officials = [
            stack.enter_context(closing(Worker("vla_rl.sim._timing:TimedOfficial", ensure_assets(), cameras, _SIZE)))
            for cameras in ((), _CAMERAS)
        ]
        runs = []
        for repeat in range(repeats + 1):  # the first only warms both up
            (episode,) = collect(blind, ScriptedExpert(), [EpisodeSpec(0, 0, placement=repeat)])
            chunks = episode.executed[: _MAX_STEPS if repeat else _CHUNK]
            chunks = chunks[: max((len(chunks) - 1) // _CHUNK, 1) * _CHUNK].reshape(-1, _CHUNK, 7)  # short of success
            runs.append(_time_episode(task, blind, seeing, officials, repeat, chunks))
            if repeat:
                advance(task.name)
        return runs[1:], officials[1].call("opengl_device")


def _time_episode(
    task: Task, blind: LiberoEnv, seeing: LiberoEnv, officials: list[Worker], placement: int, chunks: np.ndarray
) -> Times:
    times: Times = defaultdict(list)
    engine: Any = seeing._engine
    new = _cpu_seconds(seeing.reset, options={"placement": time.time_ns() % 2**40})  # so that nothing is cached
    blind.reset(options={"placement": placement})
    start = blind._episodes[0]
    officials[0].call("time_reset", task, start)
    reset = officials[1].call("time_reset", task, start)
    times["reset_new"].append((reset, new))
    times["reset_settled"].append((reset, _cpu_seconds(seeing.reset, options={"placement": placement})))
    for index, chunk in enumerate(chunks):
        ours = sum(_cpu_seconds(blind.step, action[None]) for action in chunk)
        times["step"].append((officials[0].call("time_steps", chunk, False) / _CHUNK, ours / _CHUNK))
        every_step = index % 4 == 1  # so slow that a quarter of the chunks must do
        pair = officials[1].call("time_steps", chunk, every_step), _cpu_seconds(seeing.step, chunk[None])
        times["chunk_drawn_every_step" if every_step else "chunk_drawn_once"].append(pair)
        if index % 2 == 0:
            times["frames"].append((officials[1].call("time_frames"), _cpu_seconds(engine.rows[0]._read)))
    return times


def _cpu_seconds(function: Callable, *args: Any, **kwargs: Any) -> float:
    began = time.process_time()
    function(*args, **kwargs)
    return time.process_time() - began


def _summarise(runs: list[list[tuple[float, float]]]) -> dict[str, Any]:
    official, ours = 1000 * np.array([np.mean(pairs, 0) for pairs in runs]).T
    return {
        "official_ms": float(np.median(official)),
        "ours_ms": float(np.median(ours)),
        "speedup": _range(official / ours),
    }


def _range(values: Any) -> dict[str, float]:
    return {"median": float(np.median(values)), "low": float(np.min(values)), "high": float(np.max(values))}


def _spread(figures: dict[str, float], form: str) -> str:
    return f"{form} ({form} to {form})".format(figures["median"], figures["low"], figures["high"])


def _scaling(repeats: int) -> dict[str, dict[str, float]]:
    tasks = [task.name for task in resolve_tasks("libero_spatial")]
    samples: dict[str, list[float]] = defaultdict(list)
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool, progress("Scaling", repeats) as advance:

        def batch(rows: int, threads: int) -> Worker:
            worker = stack.enter_context(
                closing(Worker("vla_rl.sim._timing:TimedBatch", tasks, rows, threads, exact=False))
            )
            run(worker, 1, len(tasks))
            return worker

        def run(worker: Worker, chunks: int, task_count: int = 8) -> tuple[float, float]:
            worker.call("reset", task_count)
            return worker.call("time_chunks", chunks)

        first, second, threaded, large = batch(8, 1), batch(8, 1), batch(16, 2), batch(256, 1)
        for _ in range(repeats):
            if usable_cores() > 1:
                alone = run(first, 5)[0]
                two_processes = alone / (max(wall for wall, _ in pool.map(run, (first, second), (5, 5))) / 2)
                two_threads = alone / run(threaded, 5)[0]
                samples["gain_of_two_processes"].append(two_processes)
                samples["gain_of_two_threads"].append(two_threads)
                samples["threads_over_processes"].append(two_threads / two_processes)
            small = [run(first, 1)[1] for _ in range(8)]
            many = run(large, 1)[1]
            samples["time_per_row_at_256_over_8_rows"].append(
                many / np.mean(small + [run(first, 1)[1] for _ in range(8)])
            )
            began = time.perf_counter()
            subprocess.run([sys.executable, "-P", "-c", _FIRST_OBSERVATION, tasks[0]], check=True)
            samples["seconds_to_first_observation"].append(time.perf_counter() - began)
            advance()
        samples["gigabytes_for_256_rows_over_10_tasks"].append(large.call("peak_bytes") / 1e9)
    return {name: _range(values) for name, values in samples.items()}
