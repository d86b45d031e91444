"""What `data=` and `demos=` take: one data set or several, each with what its files do not say."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vla_rl._settings.fields import PathLike, Settings, check_value, rules, setting
from vla_rl._support.errors import UserError, check_choice

ORIENTATIONS = ("upright", "mirrored", "upside_down", "rotated")
MAX_SOURCES = 1000

Data = PathLike | Mapping[str, Any] | Sequence[PathLike | Mapping[str, Any]]
"""A path; a mapping of `path` and other keys of `DataSource`; or a list of these. `path` may be such a list too."""


@dataclass(kw_only=True)
class DataSource(Settings):
    """One data set, and how to read it."""

    path: PathLike = setting(None, "the same as data=")
    weight: float = setting(1.0, "its frames are drawn so many times as often; [a, b] for two", low=1e-6, high=1e6)
    instruction: str | None = setting(None, "for episodes that have none")
    action_columns: Sequence[str] | None = setting(None, "joined into the action; null: the format's usual one")
    state_columns: Sequence[str] | None = setting(None, "joined into the state; null: the format's usual ones")
    success_column: str | None = setting(None, "of 0 and 1, where any 1 is a success; null: the format's usual ones")
    cameras: Sequence[str] | Mapping[str, str] | None = setting(
        None, "[a, b] chooses; {agentview: a, wrist: b} also renames"
    )
    actions: str | Mapping[str, Any] | None = setting(None, "what they mean: libero, or the fields of an ActionSpec")
    orientation: str | None = setting(None, "how the stored frames look", choices=ORIENTATIONS)
    colours: str = setting("rgb", "bgr if red and blue come out swapped", choices=("rgb", "bgr"))
    split: str | None = setting(None, "of RLDS, or a filter key of robomimic; null: train, or all demonstrations")
    robot: PathLike | None = setting(None, "for ROS bags, the profile of the arm")


def check_data(key: str, data: Any) -> None:
    """Refuse a value that is neither None nor `Data`."""
    if data is not None:
        data_sources(data, key)


def data_sources(data: Data, key: str = "data") -> list[DataSource]:
    """Return each data set that `data` names. The keys beside a list of paths apply to each that lacks its own."""
    shared = dict(data) if isinstance(data, Mapping) else {"path": data}
    paths = shared.pop("path", None)
    entries = list(paths) if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]
    if not 0 < len(entries) <= MAX_SOURCES:
        raise UserError(f"{key} must name from 1 to {MAX_SOURCES} data sets, not {len(entries)}.")
    weights = shared.pop("weight", DataSource.weight)
    if not isinstance(weights, list | tuple):
        weights = [weights] * len(entries)
    if len(weights) != len(entries):
        raise UserError(f"{key}.weight has {len(weights)} numbers for {len(entries)} data sets. Give one for each.")

    sources = []
    for entry, weight in zip(entries, weights, strict=True):
        own = entry if isinstance(entry, Mapping) else {"path": entry}
        sources.append(_source({**shared, "weight": weight, **own}, key))
    return sources


def data_in_words(data: Data) -> str:
    """Return the paths in `data`, for a message or a result."""
    return ",".join(os.fspath(source.path) for source in data_sources(data))


def _source(values: dict[str, Any], key: str) -> DataSource:
    path = values.get("path")
    if not isinstance(path, PathLike) or not os.fspath(path):
        raise UserError(f"{key} must be a name or a path, not {path!r}. Give {key}=PATH.")
    known = rules(DataSource)
    for name, value in values.items():
        check_choice("key", f"{key}.{name}", [f"{key}.{each}" for each in known])
        check_value(f"{key}.{name}", value, *known[name])
    for name in ("action_columns", "state_columns", "cameras"):
        if isinstance(values.get(name), str):
            values[name] = [values[name]]
    return DataSource(**values)
