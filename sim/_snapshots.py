"""A row's snapshot as plain data, so that it can be saved as JSON and sent between ranks, and the checks on one."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError, check_count
from vla_rl.sim._cpu.row import Snapshot
from vla_rl.sim._scenes.bundle import Bundle
from vla_rl.sim._scenes.placement import MAX_DRAW
from vla_rl.sim._scenes.starts import Start

FORMAT = 1
_SETTING = ("tier", "shift", "perturb")  # what must be the same where a snapshot is restored


def to_plain(physics: Snapshot, start: Start, elapsed: int, setting: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's snapshot. `setting` has the environment's tier, shift and perturbations."""
    return {
        "format": FORMAT,
        "task": start.task.name,
        **{key: setting[key] for key in _SETTING},
        "start": list(start.id),
        "elapsed": elapsed,
        "physics": {name: np.asarray(value).tolist() for name, value in vars(physics).items()},
    }


def check_setting(snapshot: Any, setting: Mapping[str, Any]) -> None:
    """Refuse what is no snapshot, or one of another setting."""
    keys = ("format", "task", "start", "elapsed", "physics", *_SETTING)
    if not isinstance(snapshot, Mapping) or not all(key in snapshot for key in keys):
        raise UserError("Each snapshot must be one entry of what `env.unwrapped.snapshot()` returned.")
    if snapshot["format"] != FORMAT:
        raise UserError(f"The snapshot has format {snapshot['format']}, and this release reads {FORMAT}. Upgrade.")
    remedy = "Restore it in an environment like the one that it was taken in."
    if snapshot["task"] not in setting["tasks"]:
        raise UserError(f"The snapshot is of the task {snapshot['task']}, which this environment lacks. {remedy}")
    for key in _SETTING:
        if snapshot[key] != setting[key]:
            raise UserError(f"The snapshot has {key}={snapshot[key]}, and this environment {setting[key]}. {remedy}")
    check_count("A snapshot's elapsed", snapshot["elapsed"], 0)


def start_id(snapshot: Mapping[str, Any], bundle: Bundle) -> list[int]:
    """Return the `Start.id` of the episode that a snapshot is from."""
    numbers = snapshot["start"]
    are_counts = isinstance(numbers, list) and all(isinstance(number, int) and number >= 0 for number in numbers)
    is_placement = are_counts and len(numbers) == 2 and numbers[0] == 0
    is_official = are_counts and len(numbers) == 4 and numbers[0] == 1 and numbers[1] < len(bundle.starts)
    if not (is_placement or (is_official and numbers[3] <= MAX_DRAW)):
        raise UserError(f"The snapshot's start is none that {bundle.task.name} has. Take a new one.")
    return numbers


def physics_of(snapshot: Mapping[str, Any], like: Snapshot) -> Snapshot:
    """Return a snapshot's physics, if it has the shapes of `like`. Compiled code would read past a short array."""
    values: dict[str, Any] = {}
    for field in fields(Snapshot):
        wanted = np.asarray(vars(like)[field.name])
        try:
            value = np.array(snapshot["physics"].get(field.name, []), wanted.dtype).reshape(wanted.shape)
        except (KeyError, TypeError, ValueError):
            raise UserError(f"The snapshot's {field.name} does not fit {snapshot['task']}. Take a new one.") from None
        values[field.name] = value if value.ndim else value.item()
    return Snapshot(**values)


def checked_state(state: Any, bundle: Bundle) -> np.ndarray:
    """Return a `sim_state` as float64: the time, qpos and qvel."""
    size = 1 + bundle.model.nq + bundle.model.nv
    expected = f"A sim_state of {bundle.task.name} is {size} numbers (time, qpos and qvel)"
    try:
        values = np.array(state, np.float64)
    except (TypeError, ValueError):
        raise UserError(f"{expected}, not {type(state).__name__}.") from None
    if values.shape != (size,):
        raise UserError(f"{expected}, not shape {list(values.shape)}. Give one for each row.")
    if not np.isfinite(values).all():
        raise UserError(f"{expected}, and this one holds NaN or infinity.")
    return values
