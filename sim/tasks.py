"""LIBERO's task table, and the published protocols for scoring on it."""

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from vla_rl._support.errors import UserError, check_choice, unknown
from vla_rl.sim import _bddl

__all__ = ["PROTOCOLS", "Protocol", "Task", "resolve_tasks"]

OFFICIAL_STARTS = 50
OTHER_SIMULATORS = ("gymnasium", "robosuite", "maniskill", "isaac_lab", "isaac_gym")  # their tasks begin with these


@dataclass(frozen=True)
class Task:
    name: str  # "libero_spatial/0", or the absolute path of a user's file
    instruction: str
    suite: str | None = None  # None for a user's file
    stem: str | None = None  # LIBERO's own name for the task's files
    bddl: str | None = None  # a user's task, checked and normalised


@dataclass(frozen=True)
class Protocol:
    """How a published harness runs official start k. All of them settle the scene with ten idle steps."""

    step_limits: dict[str, int]
    episodes: int  # for each task
    first_seed: int
    seed_advances: bool  # the seed is first_seed + k
    draw_advances: bool  # the draw is k, not 0: one environment is reset again and again

    def step_limit(self, task: Task) -> int:
        return self.step_limits[task.suite] if task.suite else max(self.step_limits.values())


_OPENVLA_LIMITS = {"libero_spatial": 220, "libero_object": 280, "libero_goal": 300, "libero_10": 520, "libero_90": 400}
PROTOCOLS = {
    "openvla": Protocol(_OPENVLA_LIMITS, 50, 0, seed_advances=False, draw_advances=True),
    "simplevla_rl": Protocol(dict.fromkeys(_OPENVLA_LIMITS, 512), 50, 0, seed_advances=False, draw_advances=False),
    "lerobot": Protocol(_OPENVLA_LIMITS | {"libero_spatial": 280}, 10, 1000, seed_advances=True, draw_advances=False),
}


def get_protocol(name: str) -> Protocol:
    check_choice("protocol", name, PROTOCOLS)
    return PROTOCOLS[name]


def resolve_tasks(names: str | os.PathLike | Sequence[str | os.PathLike]) -> list[Task]:
    """Tasks from suites ("libero_goal"), single tasks ("libero_goal/3", or LIBERO's file name) and .bddl paths."""
    if isinstance(names, str | os.PathLike):
        names = [names]
    if not isinstance(names, Sequence) or not names:
        raise UserError(f"tasks must name at least one task, such as libero_object/0, not {names!r}.")
    return list(dict.fromkeys(task for name in names for task in _resolve(str(name).strip())))


def _resolve(name: str) -> list[Task]:
    if name.lower().endswith(".bddl"):
        path = Path(name).expanduser().resolve()
        text, instruction = _bddl.read(path, _table()["objects"])
        return [Task(str(path), instruction, bddl=text)]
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
    known = {
        suite: [Task(f"{suite}/{index}", text, suite, stem) for index, (stem, text) in enumerate(rows)]
        for suite, rows in _table()["suites"].items()
    }
    for task in [task for tasks in known.values() for task in tasks]:
        known[task.name] = known[f"{task.suite}/{task.stem}".lower()] = [task]
    return known
