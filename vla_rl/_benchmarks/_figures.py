"""How the simulator's benchmarks sum up repeated measurements."""

from typing import Any, NamedTuple

import numpy as np


class Pair(NamedTuple):
    """One measurement of each simulator, taken side by side."""

    official: float
    ours: float


def median_and_range(values: Any) -> dict[str, float]:
    """Return the `median`, `low` and `high` of the values."""
    return {"median": float(np.median(values)), "low": float(np.min(values)), "high": float(np.max(values))}


def format_range(figure: dict[str, float], form: str) -> str:
    """Return what `median_and_range` gave as text, with each number in the format `form`."""
    return f"{form} ({form} to {form})".format(figure["median"], figure["low"], figure["high"])
