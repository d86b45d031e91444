"""LIBERO's task table, and the published protocols for scoring on it."""

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from vla_rl._settings.envs import OTHER_SIMULATORS as OTHER_SIMULATORS
from vla_rl._support.errors import UserError, check_choice, unknown
from vla_rl.sim._scenes import bddl

__all__ = ["PROTOCOLS", "Protocol", "Task", "resolve_tasks"]

OFFICIAL_STARTS = 50  # for each of LIBERO's tasks


@dataclass(frozen=True)
class Task:
    """One goal in one scene: LIBERO's, a user's file, or another simulator's."""

    name: str  # "libero_spatial/0", or the absolute path of a user's file
    instruction: str
    suite: str | None = None  # None for a user's file
    stem: str | None = None  # LIBERO's own name for the task's files
    bddl: str | None = None  # a user's task, checked and normalised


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
        return self.step_limits[task.suite] if task.suite else max(self.step_limits.values())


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

    A name is a suite ("libero_goal"), one task ("libero_goal/3", or the suite and LIBERO's file name) or a .bddl path.
    """
    if isinstance(names, str | os.PathLike):
        names = [names]
    if not isinstance(names, Sequence) or not names:
        raise UserError(f"tasks must name at least one task, such as libero_object/0, not {names!r}.")
    tasks = []
    for name in names:
        tasks += _resolve(str(name).strip())
    return list(dict.fromkeys(tasks))


def _resolve(name: str) -> list[Task]:
    if name.lower().endswith(".bddl"):
        path = Path(name).expanduser().resolve()
        problem = bddl.read(path, _table()["objects"])
        return [Task(str(path), problem.instruction, bddl=problem.text)]
    known = _known()
    if name.lower() in known:
        return known[name.lower()]
    suite, _, index = name.lower().partition("/")
    if suite in OTHER_SIMULATORS:
        raise UserError(f"{name} is not one of LIBERO's tasks. For train, eval or demos, add env={suite}.")
    if suite in known and index.lstrip("-").isdigit():
        raise UserError(f"There is no task {name}: {suite} has tasks 0 to {len(known[suite]) - 1}.")
    raise unknown("task", name, known)


@functools.cache
def _table() -> dict:
    return json.loads(files("vla_rl.assets").joinpath("tasks.json").read_text())


@functools.cache
def _known() -> dict[str, list[Task]]:
    """Return the tasks that each lower-case name stands for. The suites come first, so that a message lists them."""
    suites = {
        suite: [Task(f"{suite}/{index}", instruction, suite, stem) for index, (stem, instruction) in enumerate(rows)]
        for suite, rows in _table()["suites"].items()
    }
    known = dict(suites)
    for suite, tasks in suites.items():
        for task in tasks:
            known[task.name] = [task]
            known[f"{suite}/{task.stem}".lower()] = [task]
    return known
