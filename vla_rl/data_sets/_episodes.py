"""What inspecting and exporting share: choosing episodes, reading their numbers, and naming those that are damaged."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from vla_rl._support.console import say
from vla_rl.data import Recording, as_numbers

Value = TypeVar("Value", bound=Hashable)
MAX_LISTED = 10  # in the terminal; the result has all


def evenly_spaced(length: int, count: int) -> list[int]:
    """Return at most `count` different positions, from the first to the last."""
    return np.linspace(0, length - 1, min(length, count)).round().astype(int).tolist()


def most_common(values: Iterable[Value]) -> Value | None:
    """Return the commonest value, the earliest of equals, or None if there are none."""
    counts = Counter(values)
    return max(counts, key=counts.__getitem__, default=None)


def read_numbers(episode: Recording) -> dict[str, np.ndarray]:
    """Return "action" and "state" as float32 [T, n], if the episode has them. They must be finite, as for `sft`."""
    _ = episode.length  # first, so that a broken episode gives its own cause
    columns = {name: episode.column(name) for name in ("action", "state")}
    return {name: as_numbers(episode, name, rows) for name, rows in columns.items() if rows is not None and rows.size}


def with_name(name: str, cause: str) -> str:
    """Return the cause, after the episode's name unless it has that already."""
    return cause if name in cause else f"{name}: {cause}"


def say_first(lines: Sequence[str]) -> None:
    """Print the first few lines, indented, and count the others."""
    for line in lines[:MAX_LISTED]:
        say(f"  {line}")
    if len(lines) > MAX_LISTED:
        say(f"  and {len(lines) - MAX_LISTED:,} more, in the report.")
