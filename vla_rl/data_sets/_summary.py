"""A whole data set in figures, and the faults that show only when its episodes are compared."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from vla_rl.data_sets._episodes import most_common
from vla_rl.data_sets._survey import Survey
from vla_rl.types import ActionSpec

_OUTCOMES = {True: "success", False: "failure", None: "unknown"}
_RATE_TOLERANCE = 0.05


def compare(surveys: Sequence[Survey]) -> None:
    """Note in each of one data set's readable episodes where it differs from most, or repeats another."""
    usual_cameras = most_common(tuple(found.cameras) for found in surveys if found.cameras) or ()
    for camera in usual_cameras:
        size = most_common(found.cameras[camera] for found in surveys if camera in found.cameras)
        for found in surveys:
            if camera not in found.cameras:
                found.note("missing_camera", f"It has rows, and no frames of {camera}.")
            elif found.cameras[camera] != size:
                found.note("frame_size", f"{camera} is {found.cameras[camera]}, and {size} in most episodes.")

    for name in ("action", "state"):
        usual = most_common(_width(found, name) for found in surveys)
        for found in surveys:
            if _width(found, name) != usual:
                found.note(f"{name}_size", f"Its {name} has {_width(found, name)} numbers, and most have {usual}.")

    fps = most_common(found.fps for found in surveys if found.fps)
    names_by_digest: dict[str, str] = {}
    for found in surveys:
        if fps and found.fps and abs(found.fps / fps - 1) > _RATE_TOLERANCE:
            found.note("rate", f"It has {found.fps:.4g} frames a second, and most episodes have {fps:.4g}.")
        original = names_by_digest.setdefault(found.digest, found.name)
        if found.digest and original != found.name:
            found.note("duplicate", f"It is a copy of {original}.")


def summarise(surveys: Sequence[Survey]) -> dict[str, Any]:
    """Return the figures of these readable episodes."""
    lengths = [found.length for found in surveys]
    tasks: dict[str, Counter[str]] = defaultdict(Counter)
    cameras: dict[str, Counter[str]] = defaultdict(Counter)
    for found in surveys:
        for instruction in found.instructions:
            tasks[instruction].update(["episodes", _OUTCOMES[found.success]])
        for camera, size in found.cameras.items():
            cameras[camera][size] += 1
    outcomes = Counter(_OUTCOMES[found.success] for found in surveys)
    counted = ("episodes", *_OUTCOMES.values())
    return {
        "episodes": len(surveys),
        "frames": sum(lengths),
        "lengths": {"min": min(lengths), "median": float(np.median(lengths)), "max": max(lengths)},
        "outcomes": {name: outcomes[name] for name in _OUTCOMES.values()},
        "tasks": {task: {name: counts[name] for name in counted} for task, counts in tasks.items()},
        "cameras": {camera: dict(sizes) for camera, sizes in cameras.items()},
        "rates": dict(Counter(f"{found.fps:.4g}" if found.fps else "unknown" for found in surveys)),
        "action": _pooled_ranges(surveys, "action"),
        "state": _pooled_ranges(surveys, "state"),
    }


def whole_set_problems(surveys: Sequence[Survey], action_spec: ActionSpec | None) -> list[dict[str, Any]]:
    """Return what looks wrong in one data set's readable episodes taken together."""
    problems = []
    actions = _pooled_ranges(surveys, "action")
    if actions:
        constant = np.flatnonzero(np.equal(actions["min"], actions["max"])).tolist()
        if constant:
            problems.append(("constant_action", f"Of the action's numbers, {constant} never change."))
    if actions and action_spec:
        size = len(actions["min"])
        largest = np.abs([actions["min"], actions["max"]]).max()
        if size != action_spec.size:
            problems.append(("action_size", f"The actions have {size} numbers, and should have {action_spec.size}."))
        elif action_spec.space.endswith("delta") and largest > 1 + 1e-6:
            problems.append(("action_range", f"The actions reach {largest:.3g}, and such commands are cut at 1."))
    fps = most_common(found.fps for found in surveys if found.fps)
    if fps and action_spec and abs(fps / action_spec.rate_hz - 1) > _RATE_TOLERANCE:
        text = f"The data state {fps:.4g} frames a second, and each is taken as a step at {action_spec.rate_hz:g} Hz."
        problems.append(("rate", text))
    return [{"kind": kind, "text": text} for kind, text in problems]


def _width(found: Survey, name: str) -> int:
    return len(found.ranges[name]["min"]) if name in found.ranges else 0


def _pooled_ranges(surveys: Sequence[Survey], name: str) -> dict[str, list[float]] | None:
    """Return each number's range over all frames of the episodes that have the usual count of numbers."""
    width = most_common(_width(found, name) for found in surveys if name in found.ranges)
    alike = [found for found in surveys if _width(found, name) == width]
    if not alike:
        return None
    lengths = [found.length for found in alike]
    each = {key: np.array([found.ranges[name][key] for found in alike]) for key in ("min", "max", "mean", "std")}
    mean = np.average(each["mean"], axis=0, weights=lengths)
    variance = np.average(each["std"] ** 2 + (each["mean"] - mean) ** 2, axis=0, weights=lengths)
    pooled = {"min": each["min"].min(0), "max": each["max"].max(0), "mean": mean, "std": np.sqrt(variance)}
    return {key: values.tolist() for key, values in pooled.items()}
