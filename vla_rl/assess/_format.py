"""Values as results store them, and as reports show them."""

from typing import Any

import numpy as np

from vla_rl.assess._metrics import Estimate


def json_number(value: float) -> float | None:
    """Return the value rounded to six places, or None for NaN, which JSON lacks."""
    return round(float(value), 6) if np.isfinite(value) else None


def table_cell(value: Any) -> str:
    """Return the value as a report's table shows it."""
    if value is None:
        return "\N{EN DASH}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.2f}"
    return str(value)


def describe_estimate(estimate: Estimate) -> str:
    """Return the value with its interval, as in "0.91 (0.85 to 0.96)"."""
    if estimate["value"] is None:
        return "undefined"
    if not estimate["interval"]:
        return f"{estimate['value']:.2f}"
    low, high = estimate["interval"]
    return f"{estimate['value']:.2f} ({low:.2f} to {high:.2f})"


def spaced(name: str) -> str:
    """Return a result's key as words."""
    return name.replace("_", " ")
