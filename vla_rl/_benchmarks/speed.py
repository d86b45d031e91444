"""`vla-rl bench`: the official simulator against ours, on the expert's actions.

The two take turns a chunk at a time, so that a change in the machine's speed meets both alike.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._benchmarks._figures import Pair, format_range, median_and_range
from vla_rl._benchmarks._scaling import measure_scaling
from vla_rl._benchmarks._warp_speed import bench_warp as bench_warp
from vla_rl._output.report import Report
from vla_rl._output.runs import write_result
from vla_rl._settings.commands import BenchSettings
from vla_rl._settings.envs import CAMERAS
from vla_rl._support.console import progress, say
from vla_rl.rollout import collect
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.sim.probes import OfficialTimer, ProbedEnv
from vla_rl.sim.runtime import tier
from vla_rl.sim.tasks import Task, resolve_tasks
from vla_rl.types import EpisodeSpec

SUITES_FIRST_TASKS = [f"libero_{suite}/0" for suite in ("spatial", "object", "goal", "10", "90")]
_CHUNK = 8
_MAX_STEPS = 160
_IMAGE_SIZE = 256
_CASES = {
    "step": "Control step, no cameras",
    "frames": "Two 256 px frames",
    "chunk_drawn_every_step": "Chunk of 8; official draws every step",
    "chunk_drawn_once": "Chunk of 8; official draws once",
    "reset_settled": "Reset to a start settled before",
    "reset_new": "Reset to a new placement",
}

Times = dict[str, list[Pair]]  # CPU seconds, for each case


def bench(out: Path, tasks: Sequence[str], renderer: str, repeats: int, scaling: bool) -> dict[str, Any]:
    """Time each case on each task, write the report, and return the result. `scaling` adds threads and batch sizes."""
    BenchSettings(repeats=repeats, scaling=scaling)
    resolved = resolve_tasks(tasks)
    result: dict[str, Any] = {"tasks": {}, "repeats": repeats, "renderer": renderer, "tier": tier()}
    rows = []
    with progress("Timing", len(resolved) * repeats) as advance:
        for task in resolved:
            with ExitStack() as stack:
                timer = _TaskTimer(stack, task, renderer)
                timer.time_episode(placement=0, max_steps=_CHUNK)  # only warms both up
                episodes = []
                for repeat in range(repeats):
                    episodes.append(timer.time_episode(placement=repeat + 1, max_steps=_MAX_STEPS))
                    advance(task.name)
                result["opengl_device"] = timer.opengl_device()
            cases = {case: _summarise([episode[case] for episode in episodes]) for case in _CASES}
            result["tasks"][task.name] = cases
            for case, figures in cases.items():
                times = [f"{figures[side]:.1f} ms" for side in ("official_ms", "ours_ms")]
                row = [task.name, _CASES[case], *times, format_range(figures["speedup"], "{:.1f}x")]
                say("{:17} {:38} {:>10} {:>9}  {}".format(*row))
                rows.append(row)
    say(f"The official simulator drew with: {result['opengl_device']}")

    report = Report("Speed")
    report.paragraph(
        f"CPU time on one thread; median and range of {repeats} runs. OpenGL device: {result['opengl_device']}."
    )
    report.table(["Task", "Case", "Official", "Ours", "Speed-up"], rows)
    if scaling:
        result["scaling"] = measure_scaling(max(repeats, 5))
        rows = _named_rows(result["scaling"], "{:.2f}")
        say("\n".join(f"{name:45} {text}" for name, text in rows))
        report.heading("Scaling, with two 256 px cameras")
        report.table(["", "Median and range"], rows)
    report.write(out)
    return write_result(out, "bench", result)


def bench_policy(
    out: Path, policy: Any, make_env: Callable[..., LiberoEnv], repeats: int, microbatch_size: int | None
) -> dict[str, Any]:
    """Time the parts of one training iteration of `policy`, write the report, and return the result."""
    from vla_rl._benchmarks._iteration import time_iteration  # brings torch

    BenchSettings(repeats=repeats, microbatch_size=microbatch_size)
    samples = time_iteration(policy, make_env, repeats, microbatch_size)
    iteration = {name: median_and_range(values) for name, values in samples.items()}
    rows = _named_rows(iteration, "{:.3g}")
    say("\n".join(f"{name:30} {text}" for name, text in rows))
    report = Report("One iteration")
    report.paragraph("Wall-clock time for eight decisions in every row, and four epochs of GRPO on them.")
    report.table(["", f"Median and range of {repeats} runs"], rows)
    report.write(out)
    return write_result(out, "bench", {"iteration": iteration, "repeats": repeats, "family": policy.family})


class _TaskTimer:
    """Both simulators on one task, each with and without cameras. `stack` closes them."""

    def __init__(self, stack: ExitStack, task: Task, renderer: str) -> None:
        def ours(cameras: tuple[str, ...]) -> ProbedEnv:
            return stack.enter_context(closing(ProbedEnv(1, [task.name], cameras, _IMAGE_SIZE, renderer=renderer)))

        def official(cameras: tuple[str, ...]) -> OfficialTimer:
            return stack.enter_context(closing(OfficialTimer(cameras, _IMAGE_SIZE)))

        self._ours = ours(())
        self._ours_with_cameras = ours(CAMERAS)
        self._official = official(())
        self._official_with_cameras = official(CAMERAS)

    def opengl_device(self) -> str:
        """Return the name of what draws the official frames."""
        return self._official_with_cameras.opengl_device()

    def time_episode(self, placement: int, max_steps: int) -> Times:
        """Return the times of every case, over the expert's episode from `placement`."""
        (episode,) = collect(self._ours, ScriptedExpert(), [EpisodeSpec(0, 0, placement=placement)])
        actions = episode.executed[:max_steps]
        count = max((len(actions) - 1) // _CHUNK, 1)  # short of success, after which ours would hold still
        times: Times = defaultdict(list)
        self._time_resets(placement, times)
        for index, chunk in enumerate(actions[: count * _CHUNK].reshape(count, _CHUNK, 7)):
            self._time_chunk(index, chunk, times)
        return times

    def _time_resets(self, placement: int, times: Times) -> None:
        unseen = time.time_ns() % 2**40  # so that nothing of it is cached
        new = _cpu_seconds(self._ours_with_cameras.reset, options={"placement": unseen})
        self._ours.reset(options={"placement": placement})
        start = self._ours.start_of(0)
        self._official.reset(start)
        official = self._official_with_cameras.reset(start)
        settled = _cpu_seconds(self._ours_with_cameras.reset, options={"placement": placement})
        times["reset_new"].append(Pair(official, new))
        times["reset_settled"].append(Pair(official, settled))

    def _time_chunk(self, index: int, chunk: np.ndarray, times: Times) -> None:
        ours = sum(_cpu_seconds(self._ours.step, action[None]) for action in chunk)
        official = self._official.step(chunk)
        times["step"].append(Pair(official / _CHUNK, ours / _CHUNK))

        every_step = index % 4 == 1  # so slow that a quarter of the chunks must do
        official = self._official_with_cameras.step(chunk, draw_every_step=every_step)
        ours = _cpu_seconds(self._ours_with_cameras.step, chunk[None])
        times["chunk_drawn_every_step" if every_step else "chunk_drawn_once"].append(Pair(official, ours))

        if index % 2 == 0:
            official = self._official_with_cameras.draw()
            ours = _cpu_seconds(self._ours_with_cameras.draw, 0, self._ours_with_cameras.physics(0))
            times["frames"].append(Pair(official, ours))


def _cpu_seconds(function: Callable, *args: Any, **kwargs: Any) -> float:
    began = time.process_time()
    function(*args, **kwargs)
    return time.process_time() - began


def _summarise(episodes: list[list[Pair]]) -> dict[str, Any]:
    """Return one case's figures. Each episode counts once, by its mean."""
    official, ours = 1000 * np.array([np.mean(pairs, 0) for pairs in episodes]).T
    return {
        "official_ms": float(np.median(official)),
        "ours_ms": float(np.median(ours)),
        "speedup": median_and_range(official / ours),
    }


def _named_rows(figures: dict[str, dict[str, float]], form: str) -> list[list[str]]:
    return [[name.replace("_", " "), format_range(figure, form)] for name, figure in figures.items()]
