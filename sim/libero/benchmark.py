"""LIBERO's suites, under its own names and calls. It needs no torch."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vla_rl._support.errors import check_choice
from vla_rl.sim._scenes.start_files import read_starts
from vla_rl.sim.libero._paths import get_libero_path
from vla_rl.sim.libero._refusals import Partial, not_offered
from vla_rl.sim.tasks import resolve_tasks

__all__ = ["Benchmark", "Task", "get_benchmark", "get_benchmark_dict"]

_SUITES = ("libero_spatial", "libero_object", "libero_goal", "libero_90", "libero_10")


class Task(NamedTuple):
    """One task, as LIBERO lists it."""

    name: str
    language: str
    problem: str
    problem_folder: str
    bddl_file: str
    init_states_file: str


class Benchmark(Partial):
    """One suite."""

    _called = "benchmark"

    def __init__(self, name: str, task_order_index: int = 0) -> None:
        if task_order_index != 0:
            raise not_offered("A task_order_index other than 0")
        self.name = name
        self.task_order_index = task_order_index
        self.tasks = [
            Task(str(task.stem), task.instruction, "Libero", name, f"{task.stem}.bddl", f"{task.stem}.pruned_init")
            for task in resolve_tasks(name)
        ]
        self.n_tasks = len(self.tasks)

    def get_num_tasks(self) -> int:
        """Return the number of tasks."""
        return self.n_tasks

    def get_task(self, i: int) -> Task:
        """Return task number `i`."""
        return self.tasks[i]

    def get_task_names(self) -> list[str]:
        """Return each task's name."""
        return [task.name for task in self.tasks]

    def get_task_problems(self) -> list[str]:
        """Return each task's problem."""
        return [task.problem for task in self.tasks]

    def get_task_bddl_files(self) -> list[str]:
        """Return the name of each task's file."""
        return [task.bddl_file for task in self.tasks]

    def get_task_bddl_file_path(self, i: int) -> str:
        """Return the path of a task's file."""
        return str(Path(get_libero_path("bddl_files"), self.name, self.tasks[i].bddl_file))

    def get_task_demonstration(self, i: int) -> str:
        """Return the path of a task's demonstrations, within the folder of data sets."""
        return f"{self.name}/{self.tasks[i].name}_demo.hdf5"

    def get_task_init_states(self, i: int) -> np.ndarray:
        """Return a task's official starts, [50, 1 + nq + nv]."""
        return read_starts(Path(get_libero_path("init_states"), self.name, self.tasks[i].init_states_file)).copy()


def get_benchmark_dict() -> dict[str, Callable[..., Benchmark]]:
    """Return what makes each suite, by its name."""
    return {name: functools.partial(Benchmark, name) for name in _SUITES}


def get_benchmark(benchmark_name: str) -> Callable[..., Benchmark]:
    """Return what makes one suite."""
    check_choice("suite", benchmark_name.lower(), _SUITES)
    return get_benchmark_dict()[benchmark_name.lower()]
