"""A record is the config.yaml that a run leaves in its folder: every setting, and where relative paths start."""

import os
from pathlib import Path
from typing import Any

from vla_rl._output.runs import CONFIG
from vla_rl.cli._keys import PATH_KEYS, RESERVED_NAMES
from vla_rl.cli._parts import ALGORITHM, TARGET, Config
from vla_rl.cli._yaml import dump_config, read_config

WORKING_DIRECTORY = "working_directory"


def record_text(config: Config) -> str:
    """Return the record of a run with this config."""
    record = {WORKING_DIRECTORY: os.getcwd(), **config}
    if "resume" in record:
        record["resume"] = False
    return dump_config(record)


def is_record(path: Path, values: Config) -> bool:
    """Return whether a run wrote this file, or one that it was copied from. `values` are its dotted keys."""
    if WORKING_DIRECTORY in values or _lies_in_a_run(path):
        return True
    # Version 0.1.0 left no such mark. A copy of its record names a folder that holds the same.
    return any(
        read_config(other, "Restore the file.").keys() == read_config(path, "").keys()
        for other in _records_at_out(values)
    )


def out_is_spent(path: Path, values: Config) -> bool:
    """Return whether a record's `out` is still that of its run. In a copy, the user may have put another."""
    return _lies_in_a_run(path) or bool(_records_at_out(values))


def recorded_values(values: Config, path: Path) -> Config:
    """Return a record's values as they were meant: each relative path leads from here to what it did there."""
    values = dict(values)
    if values.get(f"algorithm.{TARGET}") == ALGORITHM.by_name["ppo"].target:
        values.setdefault("algorithm.value_features", False)  # version 0.1.0 had no such key, and read none
    recorded = values.pop(WORKING_DIRECTORY, None)
    starts = [Path(recorded)] if isinstance(recorded, str) else []
    starts += _start_of_relative_out(values.get("out"), path.parent)
    for key in PATH_KEYS & values.keys():
        is_served_name = key.endswith(".vlm") and values.get(key.removesuffix("vlm") + "endpoint")
        if isinstance(values[key], list):
            values[key] = [_found(key, item, starts) for item in values[key]]
        elif not is_served_name:
            values[key] = _found(key, values[key], starts)
    return values


def _lies_in_a_run(path: Path) -> bool:
    outputs = ("result.json", "metrics.jsonl", "latest", "audit")
    return path.name == CONFIG and any((path.parent / name).exists() for name in outputs)


def _records_at_out(values: Config) -> list[Path]:
    out = values.get("out")
    if not isinstance(out, str):
        return []
    starts = (".", str(values.get(WORKING_DIRECTORY, ".")))
    records = [Path(start, os.path.expanduser(out), CONFIG) for start in starts]
    return [record for record in records if record.is_file()]


def _start_of_relative_out(out: Any, folder: Path) -> list[Path]:
    """A run at /a/runs/rl with out=runs/rl began in /a. This holds even if all of /a has been moved."""
    if not isinstance(out, str) or os.path.isabs(out):
        return []
    tail = Path(out).parts
    whole = Path(os.path.abspath(folder)).parts
    depth = len(whole) - len(tail)
    return [Path(*whole[:depth])] if whole[depth:] == tail else []


def _suite_names() -> list[str]:
    from vla_rl.sim.tasks import suite_names  # NumPy would slow every refusal

    return suite_names()


def _found(key: str, value: Any, starts: list[Path]) -> Any:
    if isinstance(value, dict):  # one of several data sets, with keys of its own
        return value | {name: _found(key, value[name], starts) for name in value.keys() & {"path", "robot"}}
    if not isinstance(value, str) or not value or value.lower() in RESERVED_NAMES:
        return value
    if key == "env.tasks" and value.lower().partition("/")[0] in _suite_names():
        return value
    for start in starts:
        if os.path.exists(start / value):
            return value if start == Path.cwd() else str(start / value)
    return value
