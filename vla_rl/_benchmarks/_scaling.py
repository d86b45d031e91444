"""`vla-rl bench scaling=true`: threads against processes, large batches, memory, and the time to start."""

import resource
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vla_rl._benchmarks._figures import median_and_range
from vla_rl._support.console import progress
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.probes import Worker
from vla_rl.sim.runtime import usable_cores
from vla_rl.sim.tasks import resolve_tasks

_PERIOD = 8  # row r does what row r % 8 does, so that any batch size has the same work for each row
_FIRST_OBSERVATION = "import sys, gymnasium, vla_rl; gymnasium.make_vec('vla_rl/Libero-v0', tasks=sys.argv[1]).reset()"


class Seconds(NamedTuple):
    """The time for one chunk in one row."""

    wall: float
    cpu: float


class TimedBatch:
    """A batch with two 256 px cameras. It runs in a process of its own."""

    def __init__(self, tasks: Sequence[str], rows: int, threads: int) -> None:
        self._env = LiberoEnv(rows, tasks, threads=threads)
        self._rows = np.arange(rows)
        self._actions = np.random.default_rng(0).uniform(-0.5, 0.5, (_PERIOD, 8, 7))[self._rows % _PERIOD]

    def time_chunks(self, chunks: int, tasks: int) -> Seconds:
        """Reset the rows over the first `tasks` tasks, and return the time that so many chunks then take."""
        self._env.reset(options={"task": self._rows % tasks, "placement": self._rows % _PERIOD})
        wall = time.perf_counter()
        cpu = time.process_time()
        for _ in range(chunks):
            self._kept = self._env.step(self._actions)  # as a caller would keep it
        count = chunks * len(self._rows)
        return Seconds((time.perf_counter() - wall) / count, (time.process_time() - cpu) / count)

    def peak_bytes(self) -> int:
        """Return the most memory that this process has held."""
        status = Path("/proc/self/status")
        if status.exists():  # Linux's getrusage would count the parent's memory before the fork
            return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
        unit = 1 if sys.platform == "darwin" else 1024
        return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_scaling(repeats: int) -> dict[str, dict[str, float]]:
    """Return the median and range of each figure, by its name."""
    tasks = [task.name for task in resolve_tasks("libero_spatial")]
    samples: dict[str, list[float]] = defaultdict(list)
    with ExitStack() as stack, progress("Scaling", repeats) as advance:

        def batch(rows: int, threads: int) -> Worker:
            worker = stack.enter_context(closing(Worker(f"{__name__}:TimedBatch", tasks, rows, threads, exact=False)))
            worker.call("time_chunks", 1, len(tasks))  # warms it up
            return worker

        small = batch(rows=8, threads=1)
        other_small = batch(rows=8, threads=1)
        threaded = batch(rows=16, threads=2)
        large = batch(rows=256, threads=1)
        for _ in range(repeats):
            if usable_cores() > 1:
                alone = _time(small, chunks=5).wall
                two_processes = alone / _wall_side_by_side([small, other_small], chunks=5)
                two_threads = alone / _time(threaded, chunks=5).wall
                samples["gain_of_two_processes"].append(two_processes)
                samples["gain_of_two_threads"].append(two_threads)
                samples["threads_over_processes"].append(two_threads / two_processes)
            samples["time_per_row_at_256_over_8_rows"].append(_cpu_ratio(large, small))
            samples["seconds_to_first_observation"].append(_seconds_to_first_observation(tasks[0]))
            advance()
        samples["gigabytes_for_256_rows_over_10_tasks"].append(large.call("peak_bytes") / 1e9)
    return {name: median_and_range(values) for name, values in samples.items()}


def _time(batch: Worker, chunks: int = 1) -> Seconds:
    return batch.call("time_chunks", chunks, _PERIOD)


def _wall_side_by_side(batches: list[Worker], chunks: int) -> float:
    """Return the wall-clock seconds for each row and chunk, over batches that all run at once."""
    with ThreadPoolExecutor(len(batches)) as pool:
        times = list(pool.map(lambda batch: _time(batch, chunks), batches))
    return max(seconds.wall for seconds in times) / len(batches)


def _cpu_ratio(large: Worker, small: Worker) -> float:
    """The small batch is timed before and after the large one, so that a drift in the machine's speed cancels."""
    before = [_time(small).cpu for _ in range(8)]
    seconds = _time(large).cpu
    after = [_time(small).cpu for _ in range(8)]
    return float(seconds / np.mean(before + after))


def _seconds_to_first_observation(task: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-P", "-c", _FIRST_OBSERVATION, task], check=True)
    return time.perf_counter() - began
