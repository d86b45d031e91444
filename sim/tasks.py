"""LIBERO's task table, and the published protocols for scoring on it."""

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

from vla_rl._settings.envs import OTHER_SIMULATORS as OTHER_SIMULATORS
from vla_rl._support.errors import UserError, check_choice, unknown
from vla_rl.sim._scenes import bddl, plus, pro

__all__ = ["PROTOCOLS", "Protocol", "Task", "resolve_tasks"]

OFFICIAL_STARTS = 50  # for each of LIBERO's tasks
_MAX_FOLDER_TASKS = 5000
_START_SUFFIXES = (".pruned_init", ".init", ".pruned_init.npz")
_START_FOLDERS = {"bddl_files": "init_files", "bddl": "init"}  # benchmarks keep two trees side by side
_ALIASES = {"libero_long": "libero_10"}


@dataclass(frozen=True)
class Task:
    """One goal in one scene: LIBERO's, a user's file, or another simulator's."""

    name: str  # "libero_spatial/0", or the absolute path of a user's file
    instruction: str
    suite: str | None = None  # None for a user's file
    stem: str | None = None  # LIBERO's own name for the task's files
    bddl: str | None = None  # a user's task, checked and normalised
    starts_file: str | None = None  # where a task that is not LIBERO's own has its starts
    fork: str | None = None  # the folder of the LIBERO fork whose code builds and judges it
    variant: plus.Variant | None = None  # for one of LIBERO-Plus's

    @property
    def libero_suite(self) -> str | None:
        """The suite of LIBERO's that it is in, or that its own suite was made from."""
        return self.suite and "_".join(self.suite.split("_")[:2])

    @property
    def start_count(self) -> int:
        """How many starts it comes with."""
        if self.starts_file:
            from vla_rl.sim._scenes.start_files import read_starts  # names are checked without numpy

            return len(read_starts(Path(self.starts_file)))
        return OFFICIAL_STARTS if self.suite else 0


@dataclass(frozen=True)
class Protocol:
    """How a published harness runs official start k. All of them settle the scene with ten idle steps."""

    step_limits: dict[str, int]  # for each suite
    episodes: int  # for each task
    first_seed: int
    seed_advances: bool  # the seed is first_seed + k
    draw_advances: bool  # the draw is k, not 0: one environment is reset again and again

    def step_limit(self, task: Task) -> int:
        """Return how many actions an episode may take. A user's task gets the longest suite's limit."""
        return self.step_limits[task.libero_suite] if task.libero_suite else max(self.step_limits.values())


_OPENVLA_LIMITS = {"libero_spatial": 220, "libero_object": 280, "libero_goal": 300, "libero_10": 520, "libero_90": 400}
PROTOCOLS = {
    "openvla": Protocol(_OPENVLA_LIMITS, 50, 0, seed_advances=False, draw_advances=True),
    "simplevla_rl": Protocol(dict.fromkeys(_OPENVLA_LIMITS, 512), 50, 0, seed_advances=False, draw_advances=False),
    "lerobot": Protocol(_OPENVLA_LIMITS | {"libero_spatial": 280}, 10, 1000, seed_advances=True, draw_advances=False),
}


def get_protocol(name: str) -> Protocol:
    """Return the protocol of this name, or raise `UserError`."""
    check_choice("protocol", name, PROTOCOLS)
    return PROTOCOLS[name]


def resolve_tasks(names: str | os.PathLike | Sequence[str | os.PathLike]) -> list[Task]:
    """Return the tasks that `names` stand for, in order and without repeats.

    A name is a suite ("libero_goal"), one task ("libero_goal/3", or the suite and the task's file name), a .bddl path
    or a folder of those. LIBERO-PRO's and LIBERO-Plus's suites are downloaded when they are first named.
    """
    if isinstance(names, str | os.PathLike):
        names = [names]
    if not isinstance(names, Sequence) or not names:
        raise UserError(f"tasks must name at least one task, such as libero_object/0, not {names!r}.")
    tasks = []
    for name in names:
        tasks += _resolve(str(name).strip())
    return list(dict.fromkeys(tasks))


def suite_names() -> list[str]:
    """Return the names of LIBERO's suites, LIBERO-PRO's and LIBERO-Plus's."""
    return [*_table()["suites"], *pro.SUITES, *plus.SUITES]


def _resolve(name: str) -> list[Task]:
    if name.lower().endswith(".bddl"):
        return [_read_task(Path(name).expanduser().resolve())]
    suite, _, which = name.lower().partition("/")
    suite = _ALIASES.get(suite, suite)
    if suite in suite_names() and not which:
        return _suite(suite)
    if suite in suite_names():
        return [_task_of(suite, which)]
    if suite in OTHER_SIMULATORS:
        raise UserError(f"{name} is not one of LIBERO's tasks. For train, eval or demos, add env={suite}.")
    if name and os.path.isdir(os.path.expanduser(name)):
        return _folder(Path(name).expanduser().resolve())
    tasks = [task.name for suite in _table()["suites"] for task in _suite(suite)]
    raise unknown("task", name, [*suite_names(), *tasks])


def _task_of(suite: str, which: str) -> Task:
    tasks = _suite(suite)
    if which.lstrip("-").isdigit():
        if which not in map(str, range(len(tasks))):
            raise UserError(f"There is no task {suite}/{which}: {suite} has tasks 0 to {len(tasks) - 1}.")
        return tasks[int(which)]
    stems = [task.stem for task in tasks]
    if suite in plus.SUITES:
        stems = [entry.name for entry in _plus_entries(suite)]
    by_name = {f"{suite}/{stem}".lower(): task for stem, task in zip(stems, tasks, strict=True)}
    check_choice("task", f"{suite}/{which}", by_name)
    return by_name[f"{suite}/{which}"]


def _read_task(path: Path) -> Task:
    fork = _fork_of(path)
    problem = bddl.read(path, None if fork else _table()["objects"])
    starts = _find_starts(path)
    instruction = problem.instruction
    # Most of LIBERO's own files have another wording than their names, and policies were trained on the names.
    official = _table()["file_languages"].get(path.stem)
    if official == instruction:
        instruction = next(row[1] for rows in _table()["suites"].values() for row in rows if row[0] == path.stem)
    return Task(str(path), instruction, bddl=problem.text, starts_file=str(starts) if starts else None, fork=fork)


def _fork_of(path: Path) -> str | None:
    """Only the user's own environment may name code to run, and never a file or a run's record."""
    named = os.environ.get("VLA_RL_FORK")
    if not named:
        return None
    fork = Path(named).expanduser().resolve()
    if not bddl.fork_package(fork):
        raise UserError(f"VLA_RL_FORK={named} has no libero/libero/envs. Set it to the top folder of a LIBERO fork.")
    return str(fork) if path.is_relative_to(fork) else None


def _folder(folder: Path) -> list[Task]:
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".bddl" and path.name[0] != ".")
    if len(paths) > _MAX_FOLDER_TASKS:
        raise UserError(f"{folder} has {len(paths)} task files, and the limit is {_MAX_FOLDER_TASKS}. Name some.")
    if not paths:
        deeper = next(folder.glob("*/*.bddl"), None)
        remedy = f"Name a folder that has some, such as {deeper.parent}." if deeper else "Name a folder that has some."
        raise UserError(f"{folder} has no .bddl file. {remedy}")
    return [_read_task(path) for path in paths]


@functools.cache
def _table() -> dict:
    return json.loads(files("vla_rl.assets").joinpath("tasks.json").read_text())


@functools.cache
def _suite(suite: str) -> list[Task]:
    if suite in pro.SUITES:
        return [_pro_task(suite, index, task) for index, task in enumerate(_suite(suite.rpartition("_")[0]))]
    if suite in plus.SUITES:
        return [_plus_task(suite, index, entry) for index, entry in enumerate(_plus_entries(suite))]
    rows = _table()["suites"][suite]
    return [Task(f"{suite}/{index}", instruction, suite, stem) for index, (stem, instruction) in enumerate(rows)]


def _pro_task(suite: str, index: int, original: Task) -> Task:
    path = pro.task_file(suite, str(original.stem))
    problem = bddl.read(path, [*_table()["objects"], *pro.KINDS])
    return Task(f"{suite}/{index}", problem.instruction, suite, original.stem, problem.text, str(_find_starts(path)))


def _plus_entries(suite: str) -> list[plus.Entry]:
    base, _, change = suite.partition("_plus_")
    return [entry for entry in plus.entries(base) if entry.change == change]


def _plus_task(suite: str, index: int, entry: plus.Entry) -> Task:
    original = _task_of(suite.partition("_plus_")[0], entry.stem.lower())
    instruction = original.instruction
    if entry.language_file:
        instruction = bddl.instruction_in(entry.language_file)
    variant = plus.Variant(original.name, entry.view, entry.arm, entry.noise)
    return replace(original, name=f"{suite}/{index}", instruction=instruction, suite=suite, variant=variant)


def _find_starts(task_file: Path) -> Path | None:
    """Return the start file of a task's name: beside it, or in the benchmark's tree of start files."""
    folders = [task_file.parent]
    for parent in task_file.parents:
        if parent.name in _START_FOLDERS:
            folders.append(parent.with_name(_START_FOLDERS[parent.name]) / task_file.parent.relative_to(parent))
    candidates = (folder / f"{task_file.stem}{suffix}" for folder in folders for suffix in _START_SUFFIXES)
    return next((path for path in candidates if path.is_file()), None)
